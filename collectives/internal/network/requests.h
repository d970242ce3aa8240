#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/collectives/internal/network/status_messages.h"

namespace dtensor::network {

// Sends and receives that are under way. Methods throw Error.
class Requests {
 public:
  struct Entry {
    int peer;
    Tag tag;
    bool is_send;
    // The caller's, to recognise it by.
    int number;
    // The same at both ends.
    bool is_paced = false;
  };

  static constexpr int64_t kLargestPart = int64_t{1} << 30;

  Requests(Network& network, const Membership& membership, StatusMessages& status_messages)
      : network_(network), membership_(membership), status_messages_(status_messages) {}

  // Of any size: a large one goes in parts, which both ends must cut alike. Returns how many.
  int Post(const Entry& entry, const void* data, int64_t bytes, int64_t part_bytes = kLargestPart);

  // Waits for them all, and calls `on_done` for each part, which may post more. It gives up if the
  // world is poisoned, a rank dies, or nothing completes before the timeout. `on_late_peer` may
  // post more too, and is called now and then while a header is long in coming.
  void Finish(absl::FunctionRef<void(const Entry&)> on_done,
              absl::FunctionRef<void()> on_late_peer);

  // Waits for ranks that may just be busy, and returns false at a failure or the timeout, for which
  // it blames nobody.
  bool FinishQuietly();

  // After a failure. Returns false if some could not be stopped, and may still use their memory.
  bool Cancel();

 private:
  using Clock = std::chrono::steady_clock;

  bool TakeCompleted(absl::FunctionRef<void(const Entry&)> on_done);
  const Entry& FindBlocker() const;
  bool AwaitsLostPeer();
  void Diagnose(int awaited, Clock::duration waited);

  Network& network_;
  const Membership& membership_;
  StatusMessages& status_messages_;
  std::vector<Network::Request> requests_;
  std::vector<Entry> entries_;
  int unfinished_ = 0;
  std::vector<Network::Ended> ended_;
  Clock::time_point last_roll_call_;
};

}  // namespace dtensor::network
