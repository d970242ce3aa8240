#pragma once

#include <deque>
#include <vector>

#include "dtensor/collectives/internal/rounds.h"
#include "dtensor/collectives/internal/shm/schedule.h"

namespace dtensor::network {

// What two ranks on different hosts tell each other before each phase. A short first message
// travels inside it, since each send costs a system call. Only the bytes that are used are sent.
struct Header {
  // Of a rank that has left the world.
  static constexpr uint64_t kGoodbye = 0;
  static constexpr int64_t kMostDataBytes = 4 << 10;
  static constexpr int64_t kMostCallBytes = 248;

  std::byte* data() { return reinterpret_cast<std::byte*>(rest); }
  const char* call() const { return rest + data_bytes; }

  uint64_t fingerprint;
  int16_t data_bytes;
  bool has_slow_link;
  uint32_t pairwise_hash;
  // The message, and then the call's description.
  alignas(16) char rest[kMostDataBytes + kMostCallBytes];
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
    // The messages that are inside the headers instead, or -1.
    int send_in_header = -1;
    int receive_in_header = -1;
    // Whether much goes in each direction; see RemoteTransfers.
    bool is_swap = false;
    // Whether it is the phase's last with a message that is large enough to be sent in place.
    bool sends_trailer = false;
    bool awaits_trailer = false;
  };

  Exchange::Phase phase;
  bool begins_phase;
  Messages messages = {};
  // On other hosts, in order.
  std::vector<Peer> peers = {};
  // Whether no data is sent until all the headers have come; see RemoteTransfers.
  bool starts_together = false;
  // The places of the swaps, in order, if they may go pairwise; see RemoteTransfers. The hash
  // is of the distances to those peers, or else 0.
  std::vector<int> pairwise = {};
  uint32_t pairwise_hash = 0;
  // Whether the next round may go pairwise with the same peers.
  bool next_swaps_alike = false;
  // For each receive, how many sources on other hosts come before it; and then their total.
  std::vector<int> first_staged = {};
  shm::PhaseSchedule inside = {};
};

struct Schedule final : PreparedExchange {
  static constexpr int64_t kMostShortScratchBytes = 2 * Header::kMostDataBytes;

  // `local_ranks` is from Segment::LocalRanks.
  Schedule(Exchange exchange, int rank, absl::Span<const int> local_ranks, int64_t round_bytes);

  std::deque<Round> rounds;
  // Whether all that crosses hosts is inside headers, and the rest is short too.
  bool is_short;
  bool streams;
  int64_t bytes_received;
  int64_t cross_host_bytes;
};

}  // namespace dtensor::network
