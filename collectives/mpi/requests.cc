#include "dtensor/collectives/mpi/requests.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "dtensor/collectives/call_queue.h"

namespace dtensor::mpi {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr int64_t kLargestPart = int64_t{1} << 30;
// MPI moves data only while it is polled, so a rank naps sooner for a peer that hasn't come yet.
constexpr microseconds kLongestPollForPeer(1000);
constexpr milliseconds kLongestPollForData(1000);
constexpr microseconds kLongestNap(1000);
// Short enough that the buffers of a socket keep the link busy.
constexpr microseconds kNapBesideComputation(150);
constexpr microseconds kAttendanceInterval(500);
constexpr milliseconds kRollCallInterval(50);
constexpr milliseconds kLongestCancel(200);

}  // namespace

int Requests::Post(const Entry& entry, const void* data, int64_t bytes) {
  int parts = 0;
  for (int64_t at = 0; at < bytes || parts == 0; at += kLargestPart, ++parts) {
    void* part = const_cast<char*>(static_cast<const char*>(data)) + at;
    const auto size = static_cast<int>(std::min(bytes - at, kLargestPart));
    MPI_Comm communicator = session_.communicator();
    MPI_Request request = MPI_REQUEST_NULL;
    Check(entry.is_send
              ? MPI_Isend(part, size, MPI_BYTE, entry.peer, entry.tag, communicator, &request)
              : MPI_Irecv(part, size, MPI_BYTE, entry.peer, entry.tag, communicator, &request),
          "starting a transfer");
    requests_.push_back(request);
    entries_.push_back(entry);
    ++unfinished_;
  }
  return parts;
}

void Requests::Finish(absl::FunctionRef<void(const Entry&)> on_done) {
  Clock::time_point last_progress = Clock::now();
  Clock::time_point last_attendance = last_progress;
  bool awaits_peer = false;
  while (unfinished_ > 0) {
    if (TakeCompleted(on_done)) {
      last_progress = last_attendance = Clock::now();
      awaits_peer = false;
      continue;
    }
    const Clock::time_point now = Clock::now();
    const Clock::duration waited = now - last_progress;
    if (now - last_attendance > kAttendanceInterval) {
      last_attendance = now;
      const Entry& blocker = FindBlocker();
      awaits_peer = blocker.tag == kHeaderTag;
      Diagnose(blocker.peer, waited);
    }
    if (waited > (awaits_peer ? kLongestPollForPeer : kLongestPollForData)) {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, kLongestNap));
    } else if (CallQueue::IsRunningAhead()) {
      std::this_thread::sleep_for(kNapBesideComputation);
    } else if (!seat_.cores.has_own_core()) {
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
    notices_.Poll();
    const Clock::duration waited = Clock::now() - began;
    if (seat_.segment->is_poisoned() || std::chrono::floor<milliseconds>(waited) >= timeout_) {
      return false;
    }
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 10 * kLongestNap));
  }
  return true;
}

bool Requests::TakeCompleted(absl::FunctionRef<void(const Entry&)> on_done) {
  completed_.resize(requests_.size());
  statuses_.resize(requests_.size());
  int count = 0;
  const int code = MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                                completed_.data(), statuses_.data());
  for (int i = 0; i < count && code == MPI_ERR_IN_STATUS; ++i) {
    Check(statuses_[i].MPI_ERROR,
          absl::StrCat("a transfer with rank ", entries_[completed_[i]].peer));
  }
  Check(code, "a transfer");
  unfinished_ -= count;
  // A copy, since `on_done` may post more.
  for (int i = 0; i < count; ++i) on_done(Entry(entries_[completed_[i]]));
  return count > 0;
}

// A peer that hasn't come, if there is one.
const Requests::Entry& Requests::FindBlocker() const {
  const Entry* blocker = nullptr;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] == MPI_REQUEST_NULL) continue;
    if (entries_[i].tag == kHeaderTag && !entries_[i].is_send) return entries_[i];
    if (blocker == nullptr) blocker = &entries_[i];
  }
  return *blocker;
}

void Requests::Diagnose(int awaited, Clock::duration waited) {
  shm::Segment& segment = *seat_.segment;
  const RankInCall self = shm::CallOf(segment, seat_.local_rank);
  notices_.Attend(awaited, waited);
  if (const Clock::time_point now = Clock::now(); now - last_roll_call_ > kRollCallInterval) {
    last_roll_call_ = now;
    if (const std::optional<int> dead = segment.FindDead()) segment.Poison(DeathError(*dead, self));
  }
  if (std::chrono::floor<milliseconds>(waited) >= timeout_) {
    segment.Poison(StallError(notices_.EndOfLine(awaited), awaited, self, timeout_));
  }
  OrThrow(segment.status());
}

bool Requests::Cancel() {
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i] != MPI_REQUEST_NULL && !entries_[i].is_send) MPI_Cancel(&requests_[i]);
  }
  // A receive that has begun can't be cancelled, but it can usually be finished.
  const Clock::time_point deadline = Clock::now() + kLongestCancel;
  bool are_stopped = true;
  for (size_t i = 0; i < requests_.size(); ++i) {
    int is_done = 0;
    while (MPI_Test(&requests_[i], &is_done, MPI_STATUS_IGNORE) == MPI_SUCCESS && is_done == 0 &&
           !entries_[i].is_send && Clock::now() < deadline) {
      std::this_thread::yield();
    }
    if (requests_[i] == MPI_REQUEST_NULL) continue;
    MPI_Request_free(&requests_[i]);
    are_stopped = false;
  }
  requests_.clear();
  entries_.clear();
  unfinished_ = 0;
  return are_stopped;
}

}  // namespace dtensor::mpi
