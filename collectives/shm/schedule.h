#pragma once

#include <cstdint>
#include <vector>

#include "dtensor/collectives/transport.h"

namespace dtensor::shm {

// One phase of an exchange, arranged by peer. It points into the exchange.
struct PhaseSchedule {
  struct Peer {
    int rank;
    // Both ranks compute the same value if, and only if, their calls agree.
    uint64_t fingerprint = 0;
    std::vector<const Exchange::Region*> sends;
    bool is_source = false;
  };

  struct Receive {
    const Exchange::Receive* receive;
    // Each source's place in `peers`, or kSelf.
    absl::InlinedVector<int, 4> sources;
    int64_t elements;
  };
  static constexpr int kSelf = -1;

  std::vector<Peer> peers;
  // Empty regions are left out of these and of the sends.
  std::vector<Receive> remote_receives;
  std::vector<Receive> local_receives;
  // A send is described by its offset in the segment and one stride per dim.
  int64_t descriptor_words = 0;
};

class Schedule final : public PreparedExchange {
 public:
  Schedule(Exchange exchange, int rank);

  const std::vector<PhaseSchedule>& phases() const { return phases_; }
  // All that this rank writes.
  int64_t bytes_written() const { return bytes_written_; }

 private:
  std::vector<PhaseSchedule> phases_;
  int64_t bytes_written_ = 0;
};

}  // namespace dtensor::shm
