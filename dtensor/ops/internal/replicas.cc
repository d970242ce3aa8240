#include "dtensor/dtensor/ops/internal/replicas.h"

#include "dtensor/dtensor/internal/agreement.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/tensor/internal/math/math.h"

namespace dtensor::ops {
namespace {

// Hosts with other CPUs, or ranks with other thread counts, add in another order. That moves a
// 16-bit result by a rounding or two, and an f32 one by several. As a fraction of the largest.
double RoundingNoise(DType dtype) {
  return dtype == DType::kBF16 ? 0x1p-6 : dtype == DType::kF16 ? 0x1p-9 : 0x1p-16;
}

// Compares each rank's values with those of the first along `axes`.
bool ReplicasAreClose(const DTensor& x) {
  World& world = x.world();
  const DeviceMesh& mesh = x.layout().mesh();
  const std::vector<int> group = mesh.GroupAlong(x.layout().AxesOf<Replicate>(), world.rank());
  const Tensor own = x.local().To(world.device()), first = own.Clone(world.allocator());
  OrThrow(Broadcast(world, group, first, group[0]));
  const Tensor difference = Tensor::Empty(own.shape(), DType::kF32, world.allocator());
  math::Map(difference, math::Function::kSub, own, first);
  const Tensor largest = Tensor::Zeros({2}, DType::kF32, world.allocator());
  if (own.num_elements() > 0) {
    math::Reduce(largest.Slice(0, 0, 1).View({}), math::Fold::kMagnitude, difference);
    math::Reduce(largest.Slice(0, 1, 2).View({}), math::Fold::kMagnitude, first);
  }
  const auto found =
      OrThrow(AllReduce(world, mesh.ranks(), largest, Reduction::kMax)).ToVector<float>();
  // A NaN, as after an overflow, shows by itself.
  return !(found[0] > RoundingNoise(x.dtype()) * found[1]);
}

}  // namespace

bool RepeatsShards(const BoundLayout& bound) {
  const Layout& layout = bound.layout();
  int64_t held = 0, copies = 1;
  bool may_repeat = layout.mesh_spec() == nullptr;
  for (int axis = 0; layout.mesh_spec() != nullptr && axis < layout.mesh().ndim(); ++axis) {
    const auto* shard = std::get_if<Shard>(&layout.mesh_spec()->placements[axis]);
    may_repeat |= shard != nullptr && !shard->repeat.empty();
    if (shard == nullptr) copies *= layout.mesh().shape()[axis];
  }
  if (!may_repeat) return false;
  for (const int rank : layout.ranks()) held += NumElements(bound.LocalShape(rank));
  return held > copies * NumElements(bound.shape());
}

uint32_t ReplicatedAxes(const Layout& layout) {
  uint32_t axes = 0;
  for (const int axis : layout.AxesOf<Replicate>()) {
    if (layout.mesh().shape()[axis] > 1) axes |= uint32_t{1} << axis;
  }
  return axes;
}

uint32_t AxesSpanned(const DeviceMesh& mesh, absl::Span<const int> ranks) {
  uint32_t axes = 0;
  std::optional<Dims> first;
  for (const int rank : ranks) {
    const std::optional<Dims> place = mesh.CoordinatesOf(rank);
    if (!first) first = place;
    for (int axis = 0; place && axis < mesh.ndim(); ++axis) {
      if ((*place)[axis] != (*first)[axis]) axes |= uint32_t{1} << axis;
    }
  }
  return axes;
}

bool ReplicasAgree(const DTensor& x) {
  const uint32_t axes = ReplicatedAxes(x.layout());
  const bool repeats = RepeatsShards(x.bound_layout());
  if ((axes == 0 && !repeats) || !x.layout().mesh().Contains(x.world().rank())) return true;
  // Checksums settle the usual case, with a few bytes.
  if (CheckReplicas(x).ok()) return true;
  OrThrow(x.world().status());
  return !repeats && ReplicasAreClose(x);
}

void FailDifferentWork(std::string_view evidence) {
  Fail(evidence,
       "; where ranks do different work with a replica, give Partial as its gradient's "
       "placement, as in ToLocal(x, {Partial{}}), and where they do the same, give Replicate");
}

}  // namespace dtensor::ops
