#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/reduction.h"
#include "dtensor/tensor/scalar.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One rank's part in one call: the single primitive that every collective and every redistribution
// is made of. It is plain data that speaks of world ranks and of this rank's own tensors.
struct Exchange {
  // A tensor that the exchange reads or writes. The caller supplies inputs and outputs, with any
  // strides, each time it runs. Scratch tensors are 1-D, and all share one temporary buffer.
  struct Slot {
    DType dtype;
    Shape shape;
  };

  struct SlotId {
    enum Role : uint8_t { kInput, kOutput, kScratch };
    friend bool operator==(const SlotId&, const SlotId&) = default;

    Role role;
    int index;
  };

  // A box of a slot. With `strides`, the slot is 1-D, `box.offsets` is the one position where the
  // region starts, and `box.sizes` and `strides` give it any number of dims.
  struct Region {
    friend bool operator==(const Region&, const Region&) = default;

    SlotId slot;
    Box box;
    std::optional<Dims> strides = std::nullopt;
  };

  struct Send {
    int peer;
    Region region;
    // The entry of `collectives` that it is a part of, if any.
    int collective = -1;
  };

  // Writes `region` with a copy of one source, or with the reduction of several, taken in order.
  // The n-th mention of a peer in a phase takes that peer's n-th send to this rank, which has the
  // same sizes and dtype. This rank may be one of the sources, and then reads `own`.
  struct Receive {
    Region region;
    absl::InlinedVector<int, 4> sources;
    std::optional<Region> own = std::nullopt;
    Reduction reduction = Reduction::kSum;
    // What avg divides by; the number of sources if 0.
    int64_t divisor = 0;
    int collective = -1;
  };

  // Within a phase nothing is ordered, so no region is both written and read, except that a
  // reduction's `own` may be its `region`. A later phase may read what an earlier one wrote.
  struct Phase {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    // Ranks to wait for even if no data passes. They must name this rank too.
    std::vector<int> meet;
    // About the most that any rank sends or receives in it, or 0 if that is not known. It must be
    // the same on all of them: a backend that stages data cuts the phase into rounds by it.
    int64_t load_bytes = 0;
  };

  // Sets a whole output to one value, before the first phase.
  struct Fill {
    int output;
    Scalar value;
  };

  // Says that some of the sends and receives add up to a native collective from one whole slot to
  // another, so that a backend may run its own algorithm in their place, before the phases.
  struct Collective {
    enum Kind : uint8_t { kAllGather, kReduceScatter, kAllReduce, kBroadcast, kBarrier };
    Kind kind;
    std::vector<int> group;
    // The same slot for a call in place, and for a broadcast. A barrier has none.
    SlotId from = {};
    SlotId to = {};
    Reduction reduction = Reduction::kSum;
    // Each member's box of an all-gather's output, or of a reduce-scatter's input. Empty unless
    // they all have the same sizes.
    std::vector<Box> parts = {};
    int root = -1;
    // Not 0 if every rank of the world makes this call, each with its group of one partition of the
    // world. It then names that partition.
    uint64_t partition = 0;
  };

  // Checks that the exchange is well formed for `rank` in a world of `world_size`.
  absl::Status Check(int rank, int world_size) const;
  const Slot& slot(SlotId id) const {
    return (id.role == SlotId::kInput    ? inputs
            : id.role == SlotId::kOutput ? outputs
                                         : scratch)[id.index];
  }
  int64_t BytesOf(const Region& region) const {
    return region.box.volume() * SizeOf(slot(region.slot).dtype);
  }
  // What `rank` receives from the other ranks for which `counts` holds.
  int64_t BytesReceived(int rank, absl::FunctionRef<bool(int)> counts) const;

  // For error messages: "all_gather of f32[4x2]".
  std::string description;
  // Equal on all the ranks of one call, and different for different calls.
  uint64_t fingerprint = 0;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<Slot> scratch;
  std::vector<Fill> fills;
  // Two ranks' phases pair up in order, counting only those in which they have dealings.
  std::vector<Phase> phases;
  // Any two ranks list those that they share in the same order.
  std::vector<Collective> collectives;
};

}  // namespace dtensor

#pragma GCC visibility pop
