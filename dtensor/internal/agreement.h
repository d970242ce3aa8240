#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/placement/internal/infer_layout.h"

// How ranks come to agree on what they hold. They first exchange what each knows, so that all
// compute the same error, and the world stays usable.
namespace dtensor {

struct TensorType {
  DType dtype;
  Shape shape;
};

// Collective. The dtype and shape of the root's tensor.
absl::StatusOr<TensorType> BroadcastType(World& world, GroupView group, const Tensor& tensor,
                                         int root);

// Collective. The local shape of every rank of a layout, by place in the mesh. Fails unless all
// ranks give the same layout, dtype and `global_shape`.
absl::StatusOr<std::vector<Shape>> GatherLocalShapes(World& world, const Tensor& local,
                                                     const Layout& layout, DimsView global_shape);

// Collective. Fails if two ranks that should hold the same bits don't.
absl::Status CheckReplicas(const DTensor& tensor);

// A hash of the elements' bits, in row-major order. It doesn't depend on the strides.
int64_t Checksum(const Tensor& tensor);

}  // namespace dtensor
