#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/placement/layout.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Where each of the spec's ranks starts in a flat tensor. No offset passes `num_elements`: 5
// elements over 4 ranks start at 0, 2, 4, 5.
absl::StatusOr<std::vector<int64_t>> FlatOffsets(const FlatSpec& spec, int64_t num_elements);

// One rank's arguments to an all-to-all-single, with one entry per rank, its own included.
struct SplitSizes {
  std::vector<int64_t> input_split_sizes;   // Elements that it sends to each rank.
  std::vector<int64_t> output_split_sizes;  // Elements that it receives from each rank.

  friend bool operator==(const SplitSizes&, const SplitSizes&) = default;
};

// The split sizes of the rank at position `index` of a group, for moving a flat tensor from one
// list of offsets to another. Both lists have one offset per rank of the group.
absl::StatusOr<SplitSizes> FlatSplitSizes(absl::Span<const int64_t> from_offsets,
                                          absl::Span<const int64_t> to_offsets,
                                          int64_t num_elements, int index);

}  // namespace dtensor

#pragma GCC visibility pop
