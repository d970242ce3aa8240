#pragma once

#include "absl/status/statusor.h"
#include "dtensor/placement/bound_layout.h"

#pragma GCC visibility push(default)

namespace dtensor {

// The same layout in another form: every rank holds the same elements in the same order, so its
// local tensor is at most reshaped. Where no exact form exists, the error says why.

// A spec becomes a mesh with one axis per dim that is cut, and one for replicas. So its boxes
// must form a grid, with the same number of replicas each.
absl::StatusOr<Layout> ToPlacements(const BoundLayout& layout);
absl::StatusOr<Layout> ToChunkSpec(const BoundLayout& layout);
absl::StatusOr<Layout> ToEnumerableSpec(const BoundLayout& layout);
absl::StatusOr<Layout> ToFlatSpec(const BoundLayout& layout);

}  // namespace dtensor

#pragma GCC visibility pop
