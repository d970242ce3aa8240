#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/collectives/exchange.h"

// For backends that send messages, and so must pack what is not contiguous. Both ends of a transfer
// make every choice here alike, from sizes alone.
namespace dtensor {

// Half of the budget is for a backend's buffers: two rounds at once, each sending and receiving.
constexpr int64_t RoundBytesFor(int64_t memory_budget) {
  return memory_budget < 128 ? 16 : memory_budget / 8;
}

int64_t CountRounds(int64_t bytes, int64_t round_bytes);

// Visits slice `index` of a box cut into `count`, as boxes in row-major order. Cuts fall between
// whole rows where there are enough of them.
void ForEachBoxOfSlice(const Box& box, int64_t count, int64_t index,
                       absl::FunctionRef<void(const Box&)> visit);

// Cuts a phase into one or more, in each of which a rank moves about `round_bytes` at most. The
// n-th has the n-th slice of every region, so the addends of a reduction arrive together. Empty
// regions and `meet` are left out.
std::vector<Exchange::Phase> CutIntoRounds(const Exchange& exchange, const Exchange::Phase& phase,
                                           int64_t round_bytes);

// What passes between two ranks at once: one large region, or all their small ones together.
struct Message {
  // A region this large is worth a message of its own, which may then need no packing.
  static constexpr int64_t kSmallestAlone = 64 << 10;

  struct Part {
    // In the round's sends or receives, and for a receive also among its remote sources.
    int index;
    int source;
    int64_t offset;
  };

  int peer;
  int64_t bytes = 0;
  std::vector<Part> parts = {};
  // An earlier send with the same contents, which need be packed only once.
  int same_as = -1;
};

struct Messages {
  // Those of `round` with the ranks for which `is_remote` holds. The messages between two ranks are
  // in the same order at both ends.
  static Messages Of(const Exchange& exchange, const Exchange::Phase& round,
                     absl::FunctionRef<bool(int)> is_remote);

  std::vector<Message> sends;
  std::vector<Message> receives;
};

// Staged data starts at multiples of this, so that vector loads are aligned.
constexpr int64_t AlignForStaging(int64_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace dtensor
