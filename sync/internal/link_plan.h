#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/sync/internal/catalog.h"
#include "dtensor/sync/internal/targets.h"

namespace dtensor::sync {

// What one rank of a subscriber does to get a version. It needs no other rank's plan.
//
// A weight's block may lie on several ranks of the publisher. So quantising takes two rounds: they
// first say the largest magnitudes of their parts, and are then told the scales.
struct LinkPlan {
  // A box of the scales of one of the model's quantised weights.
  struct ScaleGroup {
    const models::Quantised* weight;
    Box box;
  };

  // Elements of a target.
  struct Place {
    Place Of(const Box& inner, const Box& outer) const {
      return {target, start + models::DistanceTo(inner, outer, strides), strides};
    }

    int target = 0;
    int64_t start = 0;
    Dims strides = {};
  };

  struct Move {
    // In place of a rank of the publisher. `read` then has the sizes and the dtype, and for scales
    // their place in the group. What no map can say is computed from the item's values.
    static constexpr int kZeros = -1, kInverseScales = -2, kComputed = -3;

    int rank;
    Read read;
    // Those that widen, and so are made after the elements have travelled.
    std::vector<DType> casts = {};
    Place to = {};
    // If it quantises or writes scales.
    int group = -1;
    // For kComputed: where it lies in the item.
    Dims offsets = {};
  };

  // No move's result is over `most_bytes`. Fails unless the moves write each element of the rank's
  // shares once.
  static absl::StatusOr<LinkPlan> Create(const Catalog& catalog, const std::vector<Target>& targets,
                                         int rank, const std::vector<bool>& is_near,
                                         int64_t most_bytes);

  std::vector<ScaleGroup> groups;
  std::vector<Move> amax_moves;
  std::vector<Move> moves;
};

// Cuts a box of these sizes into boxes of at most `most` elements, of whole rows where those fit.
void ForEachSlab(DimsView sizes, int64_t most, absl::FunctionRef<void(const Box&)> visit);

}  // namespace dtensor::sync
