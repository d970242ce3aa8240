#pragma once

#include <deque>
#include <vector>

#include "dtensor/collectives/internal/rounds.h"
#include "dtensor/collectives/internal/shm/schedule.h"

namespace dtensor::network {

// What two ranks on different hosts tell each other before each phase. Only the text that is used
// is sent.
struct Header {
  // Of a rank that has left the world.
  static constexpr uint64_t kGoodbye = 0;

  uint64_t fingerprint;
  char call[248];
};

// A part of a phase that fits the staging memory. What crosses hosts comes first, and then what
// happens inside this one, which includes unpacking and reducing what has come.
struct Round {
  struct Peer {
    int rank;
    // What to compare headers by, in the first round of a phase.
    uint64_t fingerprint = 0;
    // Places in the round's messages.
    std::vector<int> sends = {};
    std::vector<int> receives = {};
    // Whether much goes in each direction; see RemoteTransfers.
    bool is_swap = false;
    // Whether a message is large enough to be sent in place, and so needs a trailer.
    bool sends_trailer = false;
    bool awaits_trailer = false;
  };

  Exchange::Phase phase;
  bool begins_phase;
  Messages messages = {};
  // On other hosts, in order.
  std::vector<Peer> peers = {};
  // For each receive, how many sources on other hosts come before it; and then their total.
  std::vector<int> first_staged = {};
  shm::PhaseSchedule inside = {};
};

struct Schedule final : PreparedExchange {
  // `local_ranks` is from Segment::LocalRanks.
  Schedule(Exchange exchange, int rank, absl::Span<const int> local_ranks, int64_t round_bytes);

  std::deque<Round> rounds;
  bool streams;
  int64_t bytes_received;
  int64_t cross_host_bytes;
};

}  // namespace dtensor::network
