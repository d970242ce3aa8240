#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/collectives/internal/host/membership.h"
#include "dtensor/collectives/internal/pairing.h"

namespace dtensor::shm {

// What keeps a rank from going on.
struct Blocker {
  enum Kind : uint8_t { kPost, kDone, kRing };

  int peer;
  Kind kind;
};

// The rest of a world that has several hosts. It speaks of world ranks.
class OtherHosts {
 public:
  // Called about every millisecond of a wait for `awaited`. It may poison the segment.
  virtual void Attend(int awaited, std::chrono::steady_clock::duration waited) = 0;
  // The rank at the end of the line of waits that begins with `awaited`.
  virtual int EndOfLine(int awaited) = 0;

 protected:
  ~OtherHosts() = default;
};

// Paces one rank's polling: it spins briefly, then sleeps, and gives up with a cause when waiting
// can't succeed. The caller polls between any two calls of Pause.
//
// No wake-up is lost. The waiter reads its doorbell, sets `sleeping`, polls once more, and sleeps
// only if the doorbell is unchanged; a peer stores, and then reads `sleeping`. All are sequentially
// consistent, or parted by a fence, so either the poll sees the store or the peer sees `sleeping`
// and rings.
class Waiter {
 public:
  // `other_hosts` may be null.
  Waiter(const Membership& membership, OtherHosts* other_hosts)
      : segment_(*membership.segment),
        rank_(membership.local_rank),
        has_own_core_(membership.cores.has_own_core()),
        other_hosts_(other_hosts) {
    unwoken_.reserve(size_t{2} * segment_.size());
  }

  // Call when a poll has found something new, before telling any peer anything.
  void Reset() {
    if (announced_) Withdraw();
    pauses_ = 0;
  }
  // For a store that `peer` may be asleep for. The fence would stall until the line has come from
  // the other core, so it is put off until WakePeers, or until a wait has lasted a few polls.
  void WakeLater(int peer) { unwoken_.push_back(peer); }
  void WakePeers() {
    if (unwoken_.empty()) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (const int peer : unwoken_) segment_.Wake(peer);
    unwoken_.clear();
  }
  // Call when a poll has found nothing new. A failure has poisoned the world.
  absl::Status Pause(Blocker blocker);

 private:
  using Clock = std::chrono::steady_clock;

  std::chrono::milliseconds timeout() const { return segment_.state(rank_).timeout; }
  bool Spin();
  void Announce(Blocker blocker);
  void Withdraw();
  absl::Status Diagnose(Blocker blocker);
  absl::Status FindDeadlock() const;
  int FindStalled(Blocker blocker) const;

  Segment& segment_;
  const int rank_;
  const bool has_own_core_;
  OtherHosts* const other_hosts_;

  std::vector<int> unwoken_;
  int64_t pauses_ = 0;
  Clock::time_point began_;
  Clock::time_point last_diagnosis_;
  bool announced_ = false;
  uint32_t announcements_ = 0;
  uint32_t doorbell_ = 0;
  // A peer that had left before the last poll, which was therefore its last chance.
  int departed_ = -1;
};

// For error messages. The text is stable while that rank waits for the caller.
inline RankInCall CallOf(const Segment& segment, int rank) {
  return {segment.WorldRank(rank), segment.state(rank).call};
}

}  // namespace dtensor::shm
