#pragma once

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/placement/bound_layout.h"

namespace dtensor {

absl::Status CheckLocalShape(const BoundLayout& layout, int rank, DimsView local_shape);
// The same for all its ranks, by place in the mesh.
absl::Status CheckEachLocalShape(const BoundLayout& layout, absl::Span<const Shape> local_shapes);

// The global shape that gives the layout's ranks these local shapes, in the order of its mesh.
// Where one axis cuts a dim into other sizes than its plain shard would, the layout takes those
// sizes.
absl::StatusOr<BoundLayout> InferLayout(const Layout& layout, absl::Span<const Shape> local_shapes);

}  // namespace dtensor
