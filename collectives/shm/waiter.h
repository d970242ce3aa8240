#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "dtensor/collectives/shm/segment.h"

namespace dtensor::shm {

// What keeps a rank from going on.
struct Blocker {
  enum Kind : uint8_t { kPost, kDone, kPipe };

  int peer;
  Kind kind;
};

// Paces one rank's polling: it spins briefly, then sleeps, and gives up with a cause when waiting
// can't succeed. The caller polls between any two calls of Pause.
//
// No wake-up is lost. The waiter reads its doorbell, sets `sleeping`, polls once more, and sleeps
// only if the doorbell is unchanged; a peer stores, and then reads `sleeping`. All are sequentially
// consistent, so either the poll sees the store or the peer sees `sleeping` and rings.
class Waiter {
 public:
  // Without a core of its own, a rank that spins only delays the peer that it waits for.
  Waiter(Segment& segment, int rank, std::chrono::milliseconds timeout, bool has_own_core)
      : segment_(segment), rank_(rank), timeout_(timeout), has_own_core_(has_own_core) {}

  // Call when a poll has found something new, before telling any peer anything.
  void Reset() {
    if (announced_) Withdraw();
    pauses_ = 0;
  }
  // Call when a poll has found nothing new. A failure has poisoned the world.
  absl::Status Pause(Blocker blocker);

 private:
  using Clock = std::chrono::steady_clock;

  bool Spin();
  void Announce(Blocker blocker);
  void Withdraw();
  absl::Status Diagnose(Blocker blocker);
  absl::Status FindDeadlock() const;
  std::string DescribeWait(Blocker blocker) const;

  Segment& segment_;
  const int rank_;
  const std::chrono::milliseconds timeout_;
  const bool has_own_core_;

  int64_t pauses_ = 0;
  Clock::time_point began_;
  Clock::time_point last_diagnosis_;
  bool announced_ = false;
  uint32_t announcements_ = 0;
  uint32_t doorbell_ = 0;
  // A peer that had left before the last poll, which was therefore its last chance.
  int departed_ = -1;
};

}  // namespace dtensor::shm
