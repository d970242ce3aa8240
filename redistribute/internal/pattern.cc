#include "dtensor/redistribute/internal/pattern.h"

#include <algorithm>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor {
namespace {

std::optional<MeshSpec> AsMeshSpec(const Layout& layout) {
  if (const auto* chunks = std::get_if<ChunkSpec>(&layout.spec())) {
    return MeshSpec{layout.mesh(), {Shard{chunks->dim}}, {0}};
  }
  return layout.mesh_spec() != nullptr ? std::optional(*layout.mesh_spec()) : std::nullopt;
}

// If `spec` only replicates, over the ranks of `mesh`, says the same on `mesh`.
void MoveReplicasOnto(const DeviceMesh& mesh, MeshSpec& spec) {
  for (int axis = 0; axis < spec.mesh.ndim(); ++axis) {
    if (spec.mesh.shape()[axis] > 1 && !std::holds_alternative<Replicate>(spec.placements[axis])) {
      return;
    }
  }
  if (spec.mesh.size() != mesh.size() ||
      !std::ranges::all_of(mesh.ranks(), [&](int rank) { return spec.mesh.Contains(rank); })) {
    return;
  }
  spec = {mesh, std::vector<Placement>(mesh.ndim(), Replicate{}), Indices(mesh.ndim())};
}

std::vector<Cut> RealCuts(const MeshSpec& spec, int dim) {
  std::vector<Cut> cuts = CutsOfDim(spec, dim);
  std::erase_if(cuts, [](const Cut& cut) { return cut.parts == 1; });
  return cuts;
}

bool MayRepeat(const Cut& cut) { return !cut.shard->repeat.empty(); }

}  // namespace

Pattern Pattern::Of(const BoundLayout& from_layout, const BoundLayout& to_layout) {
  Pattern pattern;
  pattern.is_identity = from_layout == to_layout;
  std::optional<MeshSpec> from = AsMeshSpec(from_layout.layout());
  std::optional<MeshSpec> to = AsMeshSpec(to_layout.layout());
  if (!from || !to) return pattern;
  if (!from->mesh.SameArrangement(to->mesh)) MoveReplicasOnto(from->mesh, *to);
  if (!from->mesh.SameArrangement(to->mesh)) MoveReplicasOnto(to->mesh, *from);
  if (!from->mesh.SameArrangement(to->mesh)) return pattern;

  // A cut is kept if it, and every cut of its dim before it, is the same on both sides.
  pattern.is_regular = true;
  std::vector<bool> cut_is_kept(from->mesh.ndim());
  for (int dim = 0; dim < std::ssize(from_layout.shape()); ++dim) {
    const std::vector<Cut> before = RealCuts(*from, dim);
    const std::vector<Cut> after = RealCuts(*to, dim);
    const auto [joined, made] = std::ranges::mismatch(before, after);
    for (auto cut = before.begin(); cut != joined; ++cut) cut_is_kept[cut->axis] = true;
    if (joined != before.end() && made != after.end()) pattern.is_regular = false;
    pattern.source_repeats |= std::ranges::any_of(before, MayRepeat);
    if (pattern.source_repeats || std::ranges::any_of(after, MayRepeat)) pattern.is_regular = false;
  }

  pattern.is_all_to_all = pattern.is_regular;
  for (int axis = 0; axis < from->mesh.ndim(); ++axis) {
    if (from->mesh.shape()[axis] == 1 || cut_is_kept[axis]) continue;
    const Placement& before = from->placements[axis];
    const Placement& after = to->placements[axis];
    const bool was_partial = std::holds_alternative<Partial>(before);
    const bool was_shard = std::holds_alternative<Shard>(before);
    if (was_partial && before == after) {
      pattern.kept_partial.push_back(axis);
      continue;
    }
    // The addends of a new avg are all copies.
    const bool gets_copies =
        after == Placement(Replicate{}) || after == Placement(Partial{Reduction::kAvg});
    if (gets_copies && !was_partial && !was_shard) {
      pattern.kept_replicas.push_back(axis);
      continue;
    }
    pattern.changed.push_back(axis);
    pattern.is_all_to_all &= was_shard && std::holds_alternative<Shard>(after);
    if (gets_copies) {
      (was_shard ? pattern.gathered : pattern.all_reduced).push_back(axis);
    } else if (std::holds_alternative<Shard>(after) && !was_shard) {
      (was_partial ? pattern.scattered : pattern.sliced).push_back(axis);
    } else {
      pattern.is_regular = false;
    }
  }
  pattern.is_identity = pattern.changed.empty();
  pattern.is_all_to_all &= !pattern.is_identity;
  pattern.from = std::move(from);
  pattern.to = std::move(to);
  return pattern;
}

int64_t Pattern::SizeOf(const std::vector<int>& axes) const {
  int64_t size = 1;
  for (const int axis : axes) size *= from->mesh.shape()[axis];
  return size;
}

std::vector<int> Pattern::ReplicatedAxes() const {
  std::vector<int> axes = kept_replicas;
  axes.insert(axes.end(), gathered.begin(), gathered.end());
  axes.insert(axes.end(), all_reduced.begin(), all_reduced.end());
  std::ranges::sort(axes);
  return axes;
}

}  // namespace dtensor
