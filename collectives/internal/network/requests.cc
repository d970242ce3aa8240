#include "dtensor/collectives/internal/network/requests.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/interrupt.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/call_queue.h"

namespace dtensor::network {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// UCX copies a paced send once more, so only the start of a long one is paced.
constexpr int64_t kPacedPart = 4 << 10;
// Data moves only while the network is polled, so a rank naps sooner for a peer that hasn't come
// yet.
constexpr microseconds kLongestPollForPeer(1000);
constexpr milliseconds kLongestPollForData(1000);
constexpr microseconds kLongestNap(1000);
// Short enough that the buffers of a socket keep the link busy.
constexpr microseconds kNapBesideComputation(150);
constexpr microseconds kAttendanceInterval(500);
constexpr milliseconds kRollCallInterval(50);
constexpr milliseconds kLongestCancel(200);

}  // namespace

int Requests::Post(const Entry& entry, const void* data, int64_t bytes, int64_t part_bytes) {
  int parts = 0;
  for (int64_t at = 0, size = 0; at < bytes || parts == 0; at += size, ++parts) {
    const bool is_paced = entry.is_paced && parts == 0;
    size = std::min(bytes - at, is_paced && bytes > 16 * kPacedPart ? kPacedPart : part_bytes);
    void* part = const_cast<char*>(static_cast<const char*>(data)) + at;
    requests_.push_back(
        entry.is_send ? network_.Send(entry.peer, entry.tag, part, static_cast<int>(size), is_paced)
                      : network_.Receive(entry.peer, entry.tag, part, static_cast<int>(size)));
    entries_.push_back(entry);
    ++unfinished_;
  }
  return parts;
}

void Requests::Finish(absl::FunctionRef<void(const Entry&)> on_done,
                      absl::FunctionRef<void()> on_late_peer) {
  Clock::time_point last_progress, last_attendance;
  bool is_waiting = false, awaits_peer = false;
  while (unfinished_ > 0) {
    if (TakeCompleted(on_done)) {
      is_waiting = awaits_peer = false;
      continue;
    }
    const Clock::time_point now = Clock::now();
    if (!std::exchange(is_waiting, true)) last_progress = last_attendance = now;
    const Clock::duration waited = now - last_progress;
    if (now - last_attendance > kAttendanceInterval) {
      last_attendance = now;
      const Entry& blocker = FindBlocker();
      awaits_peer = blocker.tag == kHeaderTag;
      if (AwaitsLostPeer()) throw Error(absl::UnavailableError("a connection has broken"));
      Diagnose(blocker.peer, waited);
      if (awaits_peer && waited > kLongestPollForPeer) on_late_peer();
    }
    if (waited > (awaits_peer ? kLongestPollForPeer : kLongestPollForData)) {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, kLongestNap));
    } else if (CallQueue::IsRunningAhead()) {
      std::this_thread::sleep_for(kNapBesideComputation);
    } else if (!membership_.cores.has_own_core()) {
      std::this_thread::yield();
    }
  }
  requests_.clear();
  entries_.clear();
}

bool Requests::FinishQuietly() {
  const Clock::time_point began = Clock::now();
  while (unfinished_ > 0) {
    if (TakeCompleted([](const Entry&) {})) continue;
    if (AwaitsLostPeer()) return false;
    status_messages_.Poll();
    const Clock::duration waited = Clock::now() - began;
    if (membership_.segment->is_poisoned() ||
        std::chrono::floor<milliseconds>(waited) >= membership_.timeout()) {
      return false;
    }
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 10 * kLongestNap));
  }
  return true;
}

bool Requests::TakeCompleted(absl::FunctionRef<void(const Entry&)> on_done) {
  ended_.clear();
  network_.Poll(absl::MakeSpan(requests_), ended_);
  unfinished_ -= static_cast<int>(ended_.size());
  for (const auto& [index, status] : ended_) {
    if (!status.ok())
      throw Error(WithContext(status, absl::StrCat("a transfer with rank ", entries_[index].peer)));
  }
  // A copy, since `on_done` may post more.
  for (const Network::Ended& ended : ended_) on_done(Entry(entries_[ended.index]));
  return !ended_.empty();
}

bool Requests::AwaitsLostPeer() {
  const std::vector<int> lost = network_.LostPeers();
  for (size_t i = 0; i < requests_.size() && !lost.empty(); ++i) {
    if (requests_[i] != Network::Request::kNone && std::ranges::count(lost, entries_[i].peer) > 0)
      return true;
  }
  return false;
}

// A peer that hasn't come, if there is one.
const Requests::Entry& Requests::FindBlocker() const {
  const Entry* blocker = nullptr;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] == Network::Request::kNone) continue;
    if (entries_[i].tag == kHeaderTag && !entries_[i].is_send) return entries_[i];
    if (blocker == nullptr) blocker = &entries_[i];
  }
  return *blocker;
}

void Requests::Diagnose(int awaited, Clock::duration waited) {
  Segment& segment = *membership_.segment;
  const RankInCall self = shm::CallOf(segment, membership_.local_rank);
  status_messages_.Attend(awaited, waited);
  if (const Clock::time_point now = Clock::now(); now - last_roll_call_ > kRollCallInterval) {
    last_roll_call_ = now;
    if (const std::optional<int> dead = segment.FindDead()) segment.Poison(DeathError(*dead, self));
    if (const absl::Status stop = InterruptScope::Check(); !stop.ok())
      segment.Poison(WithContext(stop, absl::StrCat("rank ", self.rank)));
  }
  if (std::chrono::floor<milliseconds>(waited) >= membership_.timeout()) {
    segment.Poison(
        StallError(status_messages_.EndOfLine(awaited), awaited, self, membership_.timeout()));
  }
  OrThrow(segment.status());
}

bool Requests::Cancel() {
  const auto is_receiving = [&](size_t i) {
    return requests_[i] != Network::Request::kNone && !entries_[i].is_send;
  };
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (is_receiving(i)) network_.Cancel(requests_[i]);
  }
  // A receive that has begun can't be cancelled, but it can usually be finished.
  const Deadline deadline(kLongestCancel);
  bool are_stopped = true;
  for (size_t i = 0; i < requests_.size(); ++i) {
    try {
      do {
        network_.Poll({&requests_[i], 1}, ended_);
      } while (is_receiving(i) && !deadline.has_passed());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the world has its cause already.
    }
    are_stopped &=
        requests_[i] == Network::Request::kNone || network_.Drop(requests_[i], entries_[i].peer);
  }
  requests_.clear();
  entries_.clear();
  unfinished_ = 0;
  return are_stopped;
}

}  // namespace dtensor::network
