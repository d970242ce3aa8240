#pragma once

#include <cstdint>
#include <optional>

#include "dtensor/redistribute/internal/host_reductions.h"
#include "dtensor/redistribute/internal/pattern.h"
#include "dtensor/redistribute/internal/routed_hosts.h"
#include "dtensor/redistribute/internal/short_routes.h"
#include "dtensor/redistribute/internal/side.h"
#include "dtensor/redistribute/plan.h"
#include "dtensor/tensor/dtype.h"

namespace dtensor {

bool HostsReduceFirst(const BoundLayout& from, DType dtype);

// All that routing needs to know of two layouts. Its size is in proportion to the ranks.
//
// A cell is the overlap of a source tile and a target tile. All its elements have the same sources
// and the same destinations, so the planner routes one cell at a time.
struct Problem : RoutedHosts {
  // Which replica a destination reads when it keeps to its own row of the mesh: its place among the
  // sources of its own source tile, on its host and overall.
  struct ReplicaIndex {
    int on_host;
    int overall;
  };

  Problem(const BoundLayout& from, const BoundLayout& to, const Pattern& of_both,
          const RoutedHosts& routed, DType dtype, const PlanOptions& options);

  const Pattern& pattern;
  Side source;
  Side target;
  HostReductions host_reductions;
  // A host reduces the addends that it has before they cross, unless that result might not fit.
  bool hosts_reduce_first;
  ShortRoute short_route;
  // Each destination reads all the addends. With two, that costs no more than reading the result.
  bool reduces_everywhere;
  // The reduction of the target's addends, if it has new ones that hold an identity.
  std::optional<Reduction> identity_fill;
  // By place in the target's mesh.
  PooledVector<ReplicaIndex> replica_indices;

  // With this many cells, whole cells taken in rotation balance the load, and none is sliced.
  bool is_dense;
  // Each destination reads the replica of its ReplicaIndex.
  bool keeps_to_rows;
  // A source with too many destinations sends once, and they pass it on.
  bool may_relay;
  // For each of the target's runs: how many from it on, in its group, have the same size and
  // replica indices.
  PooledVector<int> alike_runs;
  // The most elements that any rank keeps in scratch memory, or more.
  int64_t scratch_bound = 0;
};

}  // namespace dtensor
