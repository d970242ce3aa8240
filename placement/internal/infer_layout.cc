#include "dtensor/placement/internal/infer_layout.h"

#include <algorithm>

#include "dtensor/base/status_util.h"

namespace dtensor {
namespace {

absl::StatusOr<int64_t> Sum(const std::vector<int64_t>& sizes) {
  int64_t sum = 0;
  for (const int64_t size : sizes) {
    if (__builtin_add_overflow(sum, size, &sum)) return Invalid("the global shape overflows");
  }
  return sum;
}

// `axes` cut the dim, in that order.
absl::StatusOr<int64_t> InferLength(MeshSpec& spec, int dim, const std::vector<int>& axes,
                                    absl::Span<const Shape> local_shapes) {
  const auto shard_of = [&](int axis) -> Shard& { return std::get<Shard>(spec.placements[axis]); };
  if (!axes.empty() && !shard_of(axes.front()).sections.empty()) {
    return Sum(shard_of(axes.front()).sections);
  }
  std::vector<int64_t> sizes;
  for (const int index : AxisOffsets(spec.mesh.shape(), axes)) {
    sizes.push_back(local_shapes[index][dim]);
  }
  for (const int axis : axes) {
    const Shard& shard = shard_of(axis);
    // A rank with more than one unit shows that none is repeated.
    const int64_t unit = shard.unit.empty() ? 1 : shard.unit.front();
    if (std::ranges::count(shard.repeat, true) > 0 &&
        (!shard.sections.empty() || std::ranges::max(sizes) <= unit)) {
      return Invalid(
          "with repeat, the global shape can't be worked out; pass the shape, or give the shard "
          "its whole length as \"sections\"");
    }
  }
  DT_ASSIGN_OR_RETURN(const int64_t length, Sum(sizes));
  for (int64_t index = 0; axes.size() == 1 && index < std::ssize(sizes); ++index) {
    if (shard_of(axes.front()).is_plain() &&
        sizes[index] != ChunkPart(length, std::ssize(sizes), index).size()) {
      shard_of(axes.front()).sizes = sizes;
    }
  }
  return length;
}

absl::StatusOr<BoundLayout> InferOnMesh(MeshSpec spec, absl::Span<const Shape> local_shapes) {
  Shape shape = local_shapes.front();
  std::vector<std::vector<int>> axes_of_dim(shape.size());
  for (const int axis : spec.order) {
    const auto* shard = std::get_if<Shard>(&spec.placements[axis]);
    if (shard == nullptr) continue;
    DT_ASSIGN_OR_RETURN(const int dim, ResolveDim(shard->dim, shape));
    if (spec.mesh.shape()[axis] > 1) axes_of_dim[dim].push_back(axis);
  }
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    DT_ASSIGN_OR_RETURN(shape[dim], InferLength(spec, dim, axes_of_dim[dim], local_shapes));
  }
  DT_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(std::move(spec)));
  return BoundLayout::Create(layout, shape);
}

absl::StatusOr<BoundLayout> InferUnchecked(const Layout& layout,
                                           absl::Span<const Shape> local_shapes) {
  if (layout.mesh_spec() != nullptr) return InferOnMesh(*layout.mesh_spec(), local_shapes);
  if (const auto* chunks = std::get_if<ChunkSpec>(&layout.spec())) {
    DT_ASSIGN_OR_RETURN(const BoundLayout on_mesh,
                        InferOnMesh({layout.mesh(), {Shard{chunks->dim}}, {0}}, local_shapes));
    return BoundLayout::Create(layout, on_mesh.shape());
  }
  const auto* listed = std::get_if<EnumerableSpec>(&layout.spec());
  if (listed == nullptr) {
    return Invalid("a flat layout doesn't let the global shape be worked out; pass the shape");
  }
  Shape shape(listed->shards.front().box.ndim(), 0);
  for (const EnumerableSpec::Entry& entry : listed->shards) {
    for (int dim = 0; dim < std::min<int>(entry.box.ndim(), std::ssize(shape)); ++dim) {
      DT_ASSIGN_OR_RETURN(const int64_t end, Sum({entry.box.offsets[dim], entry.box.sizes[dim]}));
      shape[dim] = std::max(shape[dim], end);
    }
  }
  return BoundLayout::Create(layout, shape);
}

}  // namespace

absl::Status CheckLocalShape(const BoundLayout& layout, int rank, DimsView local_shape) {
  const Shape expected = layout.LocalShape(rank);
  if (local_shape == expected) return absl::OkStatus();
  return Invalid("the local tensor of rank ", rank, " has shape ", ShapeToString(local_shape),
                 ", but ", layout.layout().ToString(), " gives it ", ShapeToString(expected),
                 " of ", ShapeToString(layout.shape()),
                 "; cut it that way, or give the shard its sizes");
}

absl::Status CheckEachLocalShape(const BoundLayout& layout, absl::Span<const Shape> local_shapes) {
  const std::vector<int>& ranks = layout.layout().ranks();
  for (size_t index = 0; index < local_shapes.size(); ++index) {
    DT_RETURN_IF_ERROR(CheckLocalShape(layout, ranks[index], local_shapes[index]));
  }
  return absl::OkStatus();
}

absl::StatusOr<BoundLayout> InferLayout(const Layout& layout,
                                        absl::Span<const Shape> local_shapes) {
  for (size_t index = 0; index < local_shapes.size(); ++index) {
    if (local_shapes[index].size() == local_shapes.front().size()) continue;
    return Invalid("rank ", layout.ranks()[0], " and rank ", layout.ranks()[index],
                   " give different numbers of dims; pass the same on every rank");
  }
  DT_ASSIGN_OR_RETURN(BoundLayout bound, InferUnchecked(layout, local_shapes));
  DT_RETURN_IF_ERROR(CheckEachLocalShape(bound, local_shapes));
  return bound;
}

}  // namespace dtensor
