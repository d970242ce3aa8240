#include "dtensor/redistribute/internal/native_collectives.h"

#include <algorithm>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/redistribute/internal/pattern.h"

namespace dtensor {
namespace {

using Collective = Exchange::Collective;

// Where each member's one piece of `parts` lies in this rank's one piece of `whole`, or nothing
// unless they are equal in size. Every member comes to the same answer.
std::vector<Box> EqualParts(const BoundLayout& parts, const BoundLayout& whole,
                            const std::vector<int>& group, int rank) {
  const std::vector<Piece> outer = whole.Pieces(rank);
  if (outer.size() != 1) return {};
  std::vector<Box> boxes;
  for (const int member : group) {
    const std::vector<Piece> inner = parts.Pieces(member);
    if (inner.size() != 1 || !outer[0].box.Contains(inner[0].box)) return {};
    Box& box = boxes.emplace_back(inner[0].box);
    if (box.sizes != boxes.front().sizes) return {};
    for (int dim = 0; dim < box.ndim(); ++dim) box.offsets[dim] -= outer[0].box.offsets[dim];
  }
  return boxes;
}

// The plan lets rows that are replicas of each other share their work. Whether each may instead run
// a collective of its own.
bool RowsMayActAlone(const Plan& plan, int world_size) {
  const Pattern& pattern = plan.pattern();
  const DeviceMesh& mesh = pattern.from->mesh;
  // With more than two addends they would move more, and might round differently. All of them must
  // choose alike, which they can only if the whole world makes the call.
  if (plan.addend_count() > 2 || mesh.size() != world_size) return false;
  // A row that spans hosts would send across what a replica nearby may hold.
  const std::vector<int> other_axes = IndicesExcept(mesh.ndim(), pattern.changed);
  const auto host_at = [&](int place) { return plan.options().hosts.HostOf(mesh.ranks()[place]); };
  const auto row = AxisOffsets(mesh.shape(), pattern.changed);
  return std::ranges::all_of(AxisOffsets(mesh.shape(), other_axes), [&](int first) {
    return std::ranges::all_of(row, [&](int at) { return host_at(first + at) == host_at(first); });
  });
}

}  // namespace

std::optional<Collective> AsCollective(const Plan& plan, int rank, int world_size, int slot) {
  const Pattern& pattern = plan.pattern();
  if (!pattern.is_regular || pattern.changed.empty() || !pattern.from->mesh.Contains(rank)) {
    return std::nullopt;
  }
  if (!pattern.kept_replicas.empty() && !RowsMayActAlone(plan, world_size)) return std::nullopt;
  Collective collective{.kind = Collective::kAllReduce,
                        .from = {Exchange::SlotId::kInput, slot},
                        .to = {Exchange::SlotId::kOutput, slot},
                        .reduction = plan.from().layout().reduction().value_or(Reduction::kSum)};
  const DeviceMesh& mesh = pattern.from->mesh;
  collective.group = mesh.GroupAlong(pattern.changed, rank);
  if (pattern.changed == pattern.gathered) {
    collective.kind = Collective::kAllGather;
    collective.parts = EqualParts(plan.from(), plan.to(), collective.group, rank);
  } else if (pattern.changed == pattern.scattered) {
    collective.kind = Collective::kReduceScatter;
    collective.parts = EqualParts(plan.to(), plan.from(), collective.group, rank);
  } else if (pattern.changed != pattern.all_reduced) {
    return std::nullopt;
  }
  if (mesh.size() == world_size) {
    collective.partition =
        Hasher().Add(mesh.ranks()).Add(mesh.shape()).Add(pattern.changed).value() | 1;
  }
  return collective;
}

}  // namespace dtensor
