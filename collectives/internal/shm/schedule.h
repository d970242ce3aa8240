#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "dtensor/collectives/internal/transport.h"

namespace dtensor::shm {

// What one phase asks of a rank inside its host, arranged by peer. It points into the phase.
struct PhaseSchedule {
  struct Peer {
    int rank;  // On this host.
    uint64_t fingerprint = 0;
    std::vector<const Exchange::Region*> sends;
    bool is_source = false;
    // What its sends take in an inline message, and the words that describe them.
    int64_t packed_bytes = 0;
    int64_t descriptor_words = 0;
    int64_t their_descriptor_words = 0;
    int64_t their_bytes = 0;
    // Whether every send is worth a system call.
    bool sends_are_long = true;
    // The receives that read it, if they are all copies that are worth a system call each.
    std::vector<const Exchange::Region*> long_copies = {};
  };

  struct Receive {
    const Exchange::Receive* receive;
    // Each source's place in `peers`, or kSelf, or kFirstStaged minus its number among the phase's
    // sources on other hosts.
    absl::InlinedVector<int, 4> sources;
    int64_t elements;
  };
  static constexpr int kSelf = -1;
  static constexpr int kFirstStaged = -2;

  // `local_ranks` is from Segment::LocalRanks. Every rank of this host in `fingerprints` is met,
  // and any other peer is met with a fingerprint of 0.
  static PhaseSchedule Of(const Exchange& exchange, const Exchange::Phase& phase, int world_rank,
                          absl::Span<const int> local_ranks,
                          const std::map<int, uint64_t>& fingerprints);

  std::vector<Peer> peers;
  // Those that read a peer's memory, and the rest. Empty regions are left out of these and of the
  // sends.
  std::vector<Receive> remote_receives;
  std::vector<Receive> local_receives;
  // A send is described by its offset in the segment, or else the complement of its address, and
  // one stride per dim.
  int64_t descriptor_words = 0;
  // Whether its copies take only microseconds.
  bool is_short = true;
};

inline int64_t InWholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Whether the results are so large that they would push themselves out of the cache anyway.
bool ShouldStream(const Exchange& exchange);

}  // namespace dtensor::shm
