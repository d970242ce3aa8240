#include "dtensor/checkpoint/internal/formats/saved_shards.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"
#include "dtensor/placement/internal/infer_layout.h"

namespace dtensor::checkpoint {
namespace {

// Of an integer, or of a tuple of them. 0 for anything else.
int64_t RanksAlong(const Pickle::Value& sizes) {
  const Dims factors = sizes.dims().value_or(Dims{sizes.integer().value_or(0)});
  return CheckShape(factors).ok() ? NumElements(factors) : 0;
}

Dims MeshShapeOf(const Pickle::Value& mesh) {
  const Pickle::Value axes = mesh["_layout"]["axes"];
  const Pickle::Value sizes = mesh["_layout"]["shape"];
  Dims shape;
  for (size_t i = 0; i < axes.size(); ++i) shape.push_back(RanksAlong(axes[i]["shape"]));
  for (size_t i = 0; i < sizes.size(); ++i) shape.push_back(RanksAlong(sizes[i]));
  if (sizes.integer()) shape.push_back(RanksAlong(sizes));
  // Older versions keep a tensor of the ranks.
  const Pickle::Value ranks = mesh["mesh"].size() > 0 ? mesh["mesh"] : mesh["_mesh"];
  return shape.empty() ? ranks.arguments()[2].dims().value_or(Dims()) : shape;
}

Pickle::Value NamesOf(const Pickle::Value& mesh) {
  return mesh["_mesh_dim_names"].size() > 0 ? mesh["_mesh_dim_names"] : mesh["mesh_dim_names"];
}

void FindStage(const Pickle::Value& root, SavedShard& shard) {
  const Dims shape = MeshShapeOf(root);
  const Dims place = root["_coordinate_on_dim"].dims().value_or(Dims());
  for (size_t axis = 0; axis < std::min(shape.size(), place.size()); ++axis) {
    const std::string_view name = NamesOf(root)[axis].text();
    if ((name == "pp" || name.starts_with("pipe")) && place[axis] >= 0 &&
        place[axis] < shape[axis] && shape[axis] <= kMaxRanks) {
      shard.stage = place[axis];
      shard.stages = shape[axis];
    }
  }
}

// A _StridedShard of split factor n cuts after later axes that together make n parts. Empty if
// there are no such axes.
std::optional<std::vector<int>> OrderOfCuts(const SavedShard& shard) {
  std::vector<int> order;
  for (int axis = static_cast<int>(shard.axes.size()) - 1; axis >= 0; --axis) {
    auto place = order.begin();
    for (int64_t parts = 1; parts != shard.axes[axis].split_factor; ++place) {
      if (place == order.end()) return std::nullopt;
      if (shard.axes[*place].dim == shard.axes[axis].dim) parts *= shard.axes[*place].size;
    }
    order.insert(place, axis);
  }
  // The axes that the spec lists take each other's places.
  auto listed = shard.order.begin();
  for (int& axis : order) {
    if (listed != shard.order.end() && std::ranges::count(shard.order, axis) > 0)
      axis = static_cast<int>(*listed++);
  }
  return order;
}

// Without an `order` the axes cut from left to right, and a _StridedShard cuts in sections.
absl::StatusOr<Layout> LayoutOnMesh(const SavedShard& shard, const DeviceMesh& mesh,
                                    const std::optional<std::vector<int>>& order) {
  MeshSpec spec{mesh, std::vector<Placement>(mesh.ndim(), Replicate{}), {}};
  if (order) spec.order = *order;
  while (std::ssize(spec.order) < mesh.ndim()) spec.order.push_back(std::ssize(spec.order));
  Shape left = shard.global_shape;
  for (size_t axis = 0; axis < shard.axes.size(); ++axis) {
    const SavedShard::Axis& saved = shard.axes[axis];
    if (!saved.dim) continue;
    DT_ASSIGN_OR_RETURN(const int dim, ResolveDim(*saved.dim, left));
    Shard cut{dim};
    for (int64_t i = 0; !order && saved.split_factor > 1 && i < saved.split_factor; ++i)
      cut.sections.push_back(ChunkPart(left[dim], saved.split_factor, i).size());
    left[dim] = ChunkPart(left[dim], saved.size, 0).size();
    spec.placements[axis] = cut;
  }
  return Layout::Create(std::move(spec));
}

// The saved mesh, with the files' ranks. Files at one place in it are replicas, on one more axis.
absl::StatusOr<DeviceMesh> MeshOfFiles(const SavedShards& shards, bool counts_replica_axes) {
  const SavedShard& first = *shards.begin()->second;
  std::vector<DeviceMesh::Axis> axes;
  Shape shape;
  for (const SavedShard::Axis& axis : first.axes) {
    shape.push_back(axis.dim || counts_replica_axes ? axis.size : 1);
    axes.push_back({axis.name, shape.back()});
  }
  std::map<Dims, std::vector<int>> ranks_at;
  for (const auto& [rank, shard] : shards) {
    Dims place = shard->coordinates;
    for (size_t axis = 0; axis < place.size(); ++axis) place[axis] %= shape[axis];
    ranks_at[place].push_back(rank);
  }
  size_t copies = 1;
  for (const auto& [place, there] : ranks_at) copies = std::max(copies, there.size());
  std::vector<int> ranks;
  for (int64_t index = 0; index < NumElements(shape); ++index) {
    const Dims place = Box::Whole(shape).IndexAt(index);
    if (ranks_at[place].size() < copies) {
      return Damaged("the file of the rank at [", absl::StrJoin(place, ", "), "] of its mesh of ",
                     ShapeToString(shape), " is missing");
    }
    std::ranges::copy(ranks_at[place], std::back_inserter(ranks));
  }
  if (copies > 1) axes.push_back({"copies", static_cast<int64_t>(copies)});
  if (auto named = DeviceMesh::Create(axes, ranks); named.ok()) return named;
  for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis].name = absl::StrCat("axis", axis);
  return DeviceMesh::Create(axes, std::move(ranks));
}

absl::StatusOr<BoundLayout> BindToFiles(const Layout& layout, const Shape& shape,
                                        const LocalShapes& locals) {
  DT_ASSIGN_OR_RETURN(BoundLayout bound, BoundLayout::Create(layout, shape));
  std::vector<Shape> found;
  for (const int rank : layout.ranks()) {
    // PyTorch gives an empty shard more than one shape.
    const Shape expected = bound.LocalShape(rank);
    found.push_back(NumElements(expected) + NumElements(locals.at(rank)) == 0 ? expected
                                                                              : locals.at(rank));
  }
  // DTensor.from_local takes shards of any sizes.
  DT_ASSIGN_OR_RETURN(bound, InferLayout(layout, found));
  if (bound.shape() == shape) return bound;
  return Damaged("it was saved as a DTensor of ", ShapeToString(shape), ", but its parts make ",
                 ShapeToString(bound.shape()));
}

}  // namespace

SavedShard SavedShard::OfDTensor(Shape global_shape, const Pickle::Value& spec) {
  SavedShard shard{std::move(global_shape)};
  const Pickle::Value mesh = spec["mesh"];
  const Pickle::Value placements = spec["placements"];
  const Pickle::Value names = NamesOf(mesh);
  FindStage(mesh["_root_mesh"], shard);
  const Dims shape = MeshShapeOf(mesh);
  shard.coordinates = mesh["_coordinate_on_dim"].dims().value_or(Dims());
  bool is_understood = shape.size() == placements.size() &&
                       shape.size() == shard.coordinates.size() && CheckShape(shape).ok() &&
                       NumElements(shape) <= kMaxRanks;
  for (size_t i = 0; i < placements.size(); ++i) {
    const Pickle::Value placement = placements[i];
    shard.is_partial |= placement.name().ends_with("Partial");
    if (!is_understood) continue;
    const Axis& axis =
        shard.axes.emplace_back(std::string(names[i].text()), shape[i], placement["dim"].integer(),
                                placement["split_factor"].integer().value_or(1));
    const bool is_cut = placement.name() == "Shard" || placement.name() == "_StridedShard";
    is_understood = (axis.dim ? is_cut && *axis.dim >= -kMaxDims && *axis.dim < kMaxDims
                              : placement.name() == "Replicate") &&
                    axis.split_factor >= 1 && axis.split_factor <= kMaxRanks &&
                    shard.coordinates[i] >= 0 && shard.coordinates[i] < axis.size;
  }
  if (!is_understood) shard.axes.clear();
  // Beside a _StridedShard, the listed order is only the default.
  if (std::ranges::any_of(shard.axes, [](const Axis& axis) { return axis.split_factor > 1; }))
    return shard;
  const Pickle::Value order = spec["shard_order"];
  for (size_t i = 0; i < std::min<size_t>(order.size(), kMaxDims); ++i) {
    const Dims axes = order[i].arguments()[1].dims().value_or(Dims());
    shard.order.insert(shard.order.end(), axes.begin(), axes.end());
  }
  Dims sorted = shard.order;
  std::ranges::sort(sorted);
  if (std::ranges::adjacent_find(sorted) != sorted.end() ||
      (!sorted.empty() && (sorted.front() < 0 || sorted.back() >= std::ssize(shard.axes)))) {
    shard.axes.clear();
  }
  return shard;
}

absl::StatusOr<BoundLayout> LayoutOfDTensor(const SavedShards& shards, const LocalShapes& locals) {
  const SavedShard& first = *shards.begin()->second;
  for (const auto& [rank, shard] : shards) {
    if (shard->axes == first.axes && shard->order == first.order) continue;
    return Damaged("the files of ranks ", shards.begin()->first, " and ", rank,
                   " give it different meshes or placements; they are not of one save");
  }
  absl::StatusOr<DeviceMesh> mesh = MeshOfFiles(shards, /*counts_replica_axes=*/true);
  // One copy of each shard is enough.
  if (!mesh.ok()) {
    if (auto fewer = MeshOfFiles(shards, /*counts_replica_axes=*/false); fewer.ok()) mesh = fewer;
  }
  DT_RETURN_IF_ERROR(mesh.status());
  absl::Status failure;
  for (const auto& order : {OrderOfCuts(first), std::optional<std::vector<int>>()}) {
    DT_ASSIGN_OR_RETURN(const Layout layout, LayoutOnMesh(first, *mesh, order));
    absl::StatusOr<BoundLayout> bound = BindToFiles(layout, first.global_shape, locals);
    if (bound.ok() || !first.order.empty()) return bound;
    failure.Update(bound.status());
  }
  return failure;
}

}  // namespace dtensor::checkpoint
