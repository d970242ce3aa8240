#include "dtensor/redistribute/internal/problem.h"

#include <algorithm>

#include "dtensor/base/internal/vectors.h"

namespace dtensor {
namespace {

// Up to this size, an all-gather stays one, however uneven its shards are.
constexpr int64_t kLargestUncheckedGather = 8;

std::vector<int> AddendAxes(const Layout& layout, const Pattern& pattern) {
  std::vector<int> axes = layout.AxesOf<Partial>();
  std::erase_if(axes, [&](int axis) { return std::ranges::count(pattern.kept_partial, axis) > 0; });
  return axes;
}

PooledVector<Problem::ReplicaIndex> FindReplicaIndices(const Layout& from, const DeviceMesh& to,
                                                       int largest_group, const Hosts& hosts) {
  PooledVector<Problem::ReplicaIndex> replica_indices(to.size());
  if (largest_group == 1) return replica_indices;
  for (int index = 0, replica = 0; index < std::ssize(replica_indices); ++index) {
    replica_indices[index] = {replica, replica};
    replica = replica + 1 < largest_group ? replica + 1 : 0;
  }
  if (from.mesh_spec() == nullptr) return replica_indices;

  // From coordinates, not from groups, because a rank whose shard is empty is in no group.
  const DeviceMesh& mesh = from.mesh();
  const std::vector<int> replica_axes = from.AxesOf<Replicate>();
  const std::vector<int> replica_offsets = AxisOffsets(mesh.shape(), replica_axes);
  std::vector<int> replicas;
  const auto host_of = [&](int rank) { return hosts.HostOf(rank); };
  for (const int first : AxisOffsets(mesh.shape(), IndicesExcept(mesh.ndim(), replica_axes))) {
    replicas.clear();
    for (const int offset : replica_offsets) replicas.push_back(mesh.ranks()[first + offset]);
    if (!std::ranges::is_sorted(replicas, {}, host_of)) {
      std::ranges::stable_sort(replicas, {}, host_of);
    }
    for (int at = 0, on_host = 0; at < std::ssize(replicas); ++at) {
      on_host = at > 0 && host_of(replicas[at]) == host_of(replicas[at - 1]) ? on_host + 1 : 0;
      if (const std::optional<int> index = to.IndexOf(replicas[at]))
        replica_indices[*index] = {on_host, at};
    }
  }
  return replica_indices;
}

PooledVector<int> CountAlikeRuns(const Problem& problem) {
  const Side& target = problem.target;
  PooledVector<int> counts(target.runs().size(), 1);
  const auto replica_index_of = [&](const Member& member) {
    return problem.keeps_to_rows && problem.source.addend_count() == 1
               ? problem.replica_indices[member.index].overall
               : 0;
  };
  for (int id = 0; id < target.group_count() && !problem.has_one_host; ++id) {
    const ReplicaGroup group = target.GroupAt(id);
    const auto members_of = [&](int run) {
      return group.members.subspan(group.runs[run].begin, group.runs[run].size());
    };
    int* own = &counts[group.runs.data() - target.runs().data()];
    for (int run = static_cast<int>(group.runs.size()) - 2; run >= 0; --run) {
      if (std::ranges::equal(members_of(run), members_of(run + 1), {}, replica_index_of,
                             replica_index_of)) {
        own[run] += own[run + 1];
      }
    }
  }
  return counts;
}

// An estimate, from how many target tiles one source tile meets.
int64_t CountCells(const Side& source, const Side& target) {
  if (source.tiles().size() == 0) return 0;
  int64_t met = 0;
  target.tiles().ForEachOverlap(source.tiles().view(source.tiles().size() / 2),
                                [&](int, int64_t) { ++met; });
  return met * source.tiles().size() * source.lanes();
}

int64_t LargestTile(const Side& side) {
  int64_t largest = 0;
  for (int tile = 0; tile < side.tiles().size(); ++tile) {
    largest = std::max(largest, side.tiles().view(tile).volume());
  }
  return largest;
}

}  // namespace

bool HostsReduceFirst(const BoundLayout& from, DType dtype) {
  return HoldsPartialResults(dtype, from.layout().reduction().value_or(Reduction::kSum));
}

Problem::Problem(const BoundLayout& from, const BoundLayout& to, const Pattern& of_both,
                 const RoutedHosts& routed, DType dtype, const PlanOptions& options)
    : RoutedHosts(routed),
      pattern(of_both),
      source(from, {hosts, pattern.kept_partial, AddendAxes(from.layout(), pattern)}),
      // The addends of an avg are all copies, so they are routed as replicas.
      target(to, {hosts, pattern.kept_partial,
                  to.layout().reduction() == Reduction::kAvg ? std::vector<int>()
                                                             : AddendAxes(to.layout(), pattern),
                  /*group_per_addend=*/true}),
      host_reductions(source),
      hosts_reduce_first(HostsReduceFirst(from, dtype)),
      identity_fill(target.addend_count() > 1 ? to.layout().reduction() : std::nullopt),
      replica_indices(FindReplicaIndices(from.layout(), to.layout().mesh(),
                                         source.addend_count() > 1 ? 1 : source.largest_group(),
                                         hosts)),
      is_dense(CountCells(source, target) > options.most_sliced_overlaps) {
  const int64_t gather_size = pattern.is_regular ? pattern.SizeOf(pattern.gathered) : 1;
  const bool is_balanced_gather =
      gather_size > 1 && (gather_size <= kLargestUncheckedGather ||
                          LargestTile(source) * (gather_size - 1) <= 2 * LargestTile(target));
  may_relay = !is_dense && !is_balanced_gather;
  keeps_to_rows =
      is_dense || is_balanced_gather ||
      (pattern.from && pattern.sliced.empty() && !identity_fill && !pattern.source_repeats);

  alike_runs = CountAlikeRuns(*this);
  short_route = ShortRoute::For(*this, dtype, options);
  reduces_everywhere = short_route.kind == ShortRoute::kOneStep ||
                       (source.addend_count() == 2 && !options.is_in_place);

  const bool destinations_reduce =
      pattern.is_regular && has_one_host && short_route.kind != ShortRoute::kGrid;
  if (source.addend_count() > 1 && !destinations_reduce) {
    scratch_bound = source.LargestLocalTensor();
  }
  if (short_route.has_relays()) scratch_bound = short_route.relayed_bound;
}

}  // namespace dtensor
