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
    Role role;
    int index;
  };

  // A box of a slot. With `strides`, the slot is 1-D, `box.offsets` is the one position where the
  // region starts, and `box.sizes` and `strides` give it any number of dims.
  struct Region {
    SlotId slot;
    Box box;
    std::optional<Dims> strides = std::nullopt;
  };

  struct Send {
    int peer;
    Region region;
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
  };

  // Within a phase nothing is ordered, so no region is both written and read, except that a
  // reduction's `own` may be its `region`. A later phase may read what an earlier one wrote.
  struct Phase {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    // Ranks to wait for even if no data passes. They must name this rank too.
    std::vector<int> meet;
  };

  // Sets a whole output to one value, before the first phase.
  struct Fill {
    int output;
    Scalar value;
  };

  // Says that what happens between one input and one output is exactly this collective, so that a
  // backend may use its own algorithm for it. Which part is whose, and the root, follow from the
  // phases: a group's order need not be that of its parts.
  struct Tag {
    enum Kind : uint8_t { kAllGather, kReduceScatter, kAllReduce, kAllToAll, kBroadcast };
    Kind kind;
    std::vector<int> group;
    // The same slot, for a call in place.
    SlotId from;
    SlotId to;
    Reduction reduction = Reduction::kSum;
  };

  // Checks that the exchange is well formed for `rank` in a world of `world_size`.
  absl::Status Check(int rank, int world_size) const;
  const Slot& slot(SlotId id) const {
    return (id.role == SlotId::kInput    ? inputs
            : id.role == SlotId::kOutput ? outputs
                                         : scratch)[id.index];
  }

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
  std::vector<Tag> tags;
};

}  // namespace dtensor
