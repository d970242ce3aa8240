#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dtensor/redistribute/pattern.h"
#include "dtensor/redistribute/side.h"
#include "dtensor/redistribute/sites.h"
#include "dtensor/tensor/dtype.h"

namespace dtensor {

// All that routing needs to know of two layouts. Its size is in proportion to the ranks.
//
// A cell is the overlap of a source tile and a target tile. All its elements have the same holders
// and the same wanters, so the planner routes one cell at a time.
struct Problem {
  // Which replica a wanter reads when it keeps to its own row of the mesh: its place among the
  // holders of its own source tile, on its host and overall.
  struct Seat {
    int on_host;
    int overall;
  };

  Problem(const BoundLayout& from, const BoundLayout& to, DType dtype, const Hosts& hosts,
          int64_t most_sliced_cells);

  Pattern pattern;
  // Routing sees one host if there is one, and also if every rank has its own: there is then no
  // way to keep traffic off the links.
  bool every_rank_has_own_host;
  Hosts hosts;
  Side source;
  Side target;
  Sites sites;
  bool has_one_host;
  // A host reduces the addends that it has before they cross, unless that result might not fit.
  bool hosts_reduce_first;
  // The reduction of the target's addends, if it has new ones that hold an identity.
  std::optional<Reduction> identity_fill;
  // By place in the target's mesh.
  std::vector<Seat> seats;

  // With this many cells, whole cells taken in rotation balance the load, and none is sliced.
  bool is_dense;
  // Wanters read the replica at their seat.
  bool keeps_to_rows;
  // A holder with too many wanters sends once, and they pass it on.
  bool may_relay;
  // For each of the target's runs: how many from it on, in its crew, have the same size and seats.
  std::vector<int> alike_runs;
  // The most elements that any rank keeps in scratch memory, or more.
  int64_t scratch_bound = 0;
};

}  // namespace dtensor
