#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>

#include "dtensor/sync/internal/channels.h"
#include "dtensor/sync/internal/protocol.h"
#include "dtensor/sync/internal/snapshots.h"

namespace dtensor::sync {

// What a publisher's rank 0 decides for all its ranks: which version a subscriber reads, and which
// slot the next one replaces. A subscriber that reads has a lease, which only steers that choice.
class Versions {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Versions(int slots) : slots_(slots) {}

  // Withdraws what the slot holds. A slot that is being read goes last, and before it one that a
  // subscriber wants changes from. Of two that are being read the newer goes, so that some pull
  // always finishes, however fast versions come.
  int64_t ChooseSlot(Time now);
  void Offer(const Grant& version);
  void WithdrawLatest() { latest_.reset(); }

  // The latest version, if it came after sequence number `after`.
  std::optional<Grant> Acquire(Peer subscriber, int64_t after, Time now);
  void Renew(Peer subscriber, Time now);
  // `held` is the sequence number that it has now.
  void Release(Peer subscriber, int64_t held, bool wants_changes);
  void Forget(Peer subscriber) { subscribers_.erase(subscriber); }
  bool Knows(Peer subscriber) const { return subscribers_.contains(subscriber); }

  // How many have taken the latest version, and whether any that still runs has not.
  int takers() const { return takers_; }
  bool IsAnyBehind() const;

 private:
  struct Known {
    int64_t reading = 0;
    Time lease_end = {};
    int64_t held = 0;
    bool wants_changes = false;
  };
  enum class Use : uint8_t { kNone, kBaseOfChanges, kBeingRead };

  Use UseOf(int64_t slot, Time now) const;

  const int slots_;
  int64_t sequences_[Snapshots::kMostSlots] = {};
  std::optional<Grant> latest_;
  int takers_ = 0;
  std::map<Peer, Known> subscribers_;
};

}  // namespace dtensor::sync
