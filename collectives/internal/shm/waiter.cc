#include "dtensor/collectives/internal/shm/waiter.h"

#include <sched.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/relax.h"
#include "dtensor/base/interrupt.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/call_queue.h"

namespace dtensor::shm {
namespace {

// About what it costs to sleep and be woken.
constexpr std::chrono::microseconds kLongestSpin(200);
constexpr int kSpinsBeforeWaking = 16;
constexpr int kSpinsPerClockRead = 128;
constexpr int kYieldsWhenCrowded = 16;
// How often a sleeper looks for deaths and deadlocks.
constexpr std::chrono::milliseconds kDiagnosisInterval(50);
constexpr std::chrono::milliseconds kAttendanceInterval(1);

// RankState::blocked is 0, or a serial number that no neighbouring wait has, the peer and the kind.
uint64_t Encode(uint32_t serial, Blocker blocker) {
  return uint64_t{serial} << 32 | static_cast<uint64_t>(blocker.peer + 1) << 2 | blocker.kind;
}

Blocker Decode(uint64_t word) {
  return {static_cast<int>(static_cast<uint32_t>(word) >> 2) - 1,
          static_cast<Blocker::Kind>(word & 3)};
}

struct Wait {
  int rank;
  uint64_t word;
};

}  // namespace

absl::Status Waiter::Pause(Blocker blocker) {
  if (!announced_) {
    if (Spin()) return absl::OkStatus();
    WakePeers();
    Announce(blocker);
    last_diagnosis_ = Clock::now();
  } else {
    if (other_hosts_ != nullptr) {
      other_hosts_->Attend(segment_.WorldRank(blocker.peer), Clock::now() - began_);
    }
    if (const absl::Status cause = Diagnose(blocker); !cause.ok()) {
      segment_.Poison(cause);
    } else if (!segment_.is_poisoned() && !segment_.HasLeft(blocker.peer)) {
      segment_.Sleep(
          rank_, doorbell_,
          other_hosts_ != nullptr ? kAttendanceInterval : std::min(kDiagnosisInterval, timeout()));
    }
  }
  segment_.state(rank_).awake_at = Clock::now().time_since_epoch().count();
  doorbell_ = segment_.state(rank_).doorbell;
  segment_.state(rank_).sleeping = 1;
  departed_ = segment_.HasLeft(blocker.peer) ? blocker.peer : -1;
  if (!segment_.is_poisoned()) return absl::OkStatus();
  Reset();
  return segment_.status();
}

bool Waiter::Spin() {
  ++pauses_;
  if (pauses_ == kSpinsBeforeWaking || !has_own_core_) WakePeers();
  if (pauses_ == 1 && CallQueue::IsRunningAhead()) {
    began_ = Clock::now();
    return false;
  }
  if (!has_own_core_) {
    if (pauses_ == 1) began_ = Clock::now();
    sched_yield();
    return pauses_ < kYieldsWhenCrowded;
  }
  Relax();
  if (pauses_ % kSpinsPerClockRead != 0) return true;
  const Clock::time_point now = Clock::now();
  if (pauses_ == kSpinsPerClockRead) began_ = now;
  return now - began_ < kLongestSpin;
}

void Waiter::Announce(Blocker blocker) {
  announced_ = true;
  segment_.state(rank_).blocked = Encode(++announcements_, blocker);
}

void Waiter::Withdraw() {
  announced_ = false;
  segment_.state(rank_).sleeping = 0;
  segment_.state(rank_).blocked = 0;
}

absl::Status Waiter::Diagnose(Blocker blocker) {
  const RankInCall self = CallOf(segment_, rank_);
  const int awaited = segment_.WorldRank(blocker.peer);
  if (departed_ == blocker.peer) return FinishedEarlyError(awaited, self);
  const Clock::time_point now = Clock::now();
  if (now - last_diagnosis_ < std::min(kDiagnosisInterval, timeout())) return absl::OkStatus();
  last_diagnosis_ = now;
  if (const std::optional<int> dead = segment_.FindDead()) return DeathError(*dead, self);
  if (std::chrono::floor<std::chrono::milliseconds>(now - began_) >= timeout()) {
    return StallError(FindStalled(blocker), awaited, self, timeout());
  }
  DT_RETURN_IF_ERROR(WithContext(InterruptScope::Check(), absl::StrCat("rank ", self.rank)));
  return FindDeadlock();
}

// A rank withdraws its word before it posts or sets `done`. So if every wait of a cycle is unmet at
// a time when no word in it has changed, none of them can ever be met. Rings always drain.
absl::Status Waiter::FindDeadlock() const {
  std::vector<Wait> chain;
  FollowWaits(rank_, [&](int rank) {
    return Decode(chain.emplace_back(rank, segment_.state(rank).blocked.load()).word).peer;
  });
  if (Decode(chain.back().word).peer != rank_) return absl::OkStatus();
  std::string cycle = absl::StrCat("rank ", segment_.WorldRank(rank_));
  for (const auto& [rank, word] : chain) {
    const Blocker blocker = Decode(word);
    const uint32_t phase = segment_.channel(rank, blocker.peer).posted;
    const Channel& answer = segment_.channel(blocker.peer, rank);
    const bool is_met =
        blocker.kind == Blocker::kPost ? answer.posted != phase - 1 : answer.done == phase;
    if (is_met || blocker.kind == Blocker::kRing) return absl::OkStatus();
    absl::StrAppend(&cycle, rank == rank_ ? "" : ", which", " waits for rank ",
                    segment_.WorldRank(blocker.peer));
  }
  for (const auto& [rank, word] : chain) {
    if (segment_.state(rank).blocked != word) return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("ranks made different calls, and are deadlocked: ", cycle, ". Rank ",
                   segment_.WorldRank(rank_), " is in ", segment_.state(rank_).call, ", and rank ",
                   segment_.WorldRank(chain[1].rank), " in ", segment_.state(chain[1].rank).call));
}

// The peer may only be waiting too, so this is the world rank at the end of the line. A rank that
// was stopped in the middle of a wait still seems to wait, but no longer wakes, and ends the line
// too.
int Waiter::FindStalled(Blocker blocker) const {
  const int64_t long_ago = (Clock::now() - timeout() / 2).time_since_epoch().count();
  bool is_stopped = false;
  const int stalled = segment_.WorldRank(EndOfWaits(blocker.peer, [&](int rank) {
    const uint64_t word = segment_.state(rank).blocked;
    is_stopped = word != 0 && segment_.state(rank).awake_at < long_ago;
    return is_stopped ? -1 : Decode(word).peer;
  }));
  return other_hosts_ != nullptr && !is_stopped ? other_hosts_->EndOfLine(stalled) : stalled;
}

}  // namespace dtensor::shm
