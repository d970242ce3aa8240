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

// The local shape of every rank of a layout.
class LocalShapes {
 public:
  // Collective. Fails unless all ranks give the same layout, dtype and `global_shape`.
  static absl::StatusOr<LocalShapes> Gather(World& world, const Tensor& local, const Layout& layout,
                                            DimsView global_shape);

  absl::Status CheckAgainst(const BoundLayout& bound) const;
  // The global shape, and the layout, that give these local shapes.
  absl::StatusOr<BoundLayout> Infer() const { return InferLayout(layout_, shapes_); }

 private:
  explicit LocalShapes(Layout layout) : layout_(std::move(layout)) {}

  Layout layout_;
  // By place in the mesh.
  std::vector<Shape> shapes_;
};

// Collective. Fails if two ranks that should hold the same bits don't.
absl::Status CheckReplicas(const DTensor& tensor);

}  // namespace dtensor
