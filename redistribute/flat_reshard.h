#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/placement/flat_offsets.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Collective. Moves a flat tensor from one list of offsets to another, with one all-to-all-single.
// Both lists have one offset per member of `group`, and `local` is this rank's 1-D part.
absl::StatusOr<Tensor> ReshardFlat(World& world, GroupView group, const Tensor& local,
                                   absl::Span<const int64_t> from_offsets,
                                   absl::Span<const int64_t> to_offsets, int64_t num_elements);

}  // namespace dtensor

#pragma GCC visibility pop
