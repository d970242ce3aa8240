#include "dtensor/redistribute/internal/cell.h"

#include <ranges>

namespace dtensor {
namespace {

// How many elements of `tile` come before its overlap with `other`, if the tile is taken one cell
// of a grid at a time. For other tilings it is still a position at which the cell fits.
int64_t PositionIn(BoxView tile, BoxView other) {
  int64_t position = 0;
  int64_t outer = 1;
  for (int dim = 0; dim < tile.ndim; ++dim) {
    const int64_t begin = std::max(tile.offsets[dim], other.offsets[dim]);
    const int64_t inner = NumElements({tile.sizes + dim + 1, tile.ndim - dim - size_t{1}});
    position += outer * (begin - tile.offsets[dim]) * inner;
    outer *= std::min(tile.end(dim), other.end(dim)) - begin;
  }
  return position;
}

}  // namespace

Slices SliceEvenly(Range range, int64_t start, int64_t total, int64_t parts, int takers) {
  Slices slices;
  if (range.size() == total) slices.reserve(std::min(parts, total));
  int64_t part = EvenPartAt(total, parts, start + range.begin);
  for (auto taker = static_cast<int>(part % takers); !range.empty(); ++part) {
    Slice& slice = slices.emplace_back();
    slice.index = taker;
    slice.range.begin = range.begin;
    slice.range.end = range.begin = std::min(range.end, EvenPart(total, parts, part).end - start);
    taker = taker + 1 < takers ? taker + 1 : 0;
  }
  return slices;
}

void Cell::SetSources(int id) {
  if (id == sources.id) return;
  sources = problem.source.GroupAt(id);
  if (is_partial) cover = problem.host_reductions.CoverOf(sources);
}

// Each search goes through the smaller of the two.
void Cell::SetDestinations(int id) {
  if (id != destinations.id) destinations = problem.target.GroupAt(id);
  shared_hosts.clear();
  bool hosts_meet = false;
  const bool has_fewer_destinations = destinations.runs.size() <= sources.runs.size();
  const ReplicaGroup& fewer = has_fewer_destinations ? destinations : sources;
  const ReplicaGroup& more = has_fewer_destinations ? sources : destinations;
  for (int run = 0; run < std::ssize(fewer.runs); ++run) {
    const int other = more.FindRun(fewer.runs[run].host);
    if (other < 0) continue;
    hosts_meet = true;
    const InBoth host = has_fewer_destinations ? InBoth{other, run} : InBoth{run, other};
    if (!is_partial || ReductionOn(host) != nullptr) shared_hosts.push_back(host);
  }

  both.clear();
  if (!hosts_meet) return;
  if (destinations.size() <= sources.size()) {
    for (int destination = 0; destination < destinations.size(); ++destination) {
      const int source = sources.Find(problem.source.KeyOf(destinations[destination].rank));
      if (source >= 0) both.push_back({source, destination});
    }
  } else {
    for (int source = 0; source < sources.size(); ++source) {
      const int destination = destinations.Find(problem.target.KeyOf(sources[source].rank));
      if (destination >= 0) both.push_back({source, destination});
    }
    std::ranges::sort(both, {}, &InBoth::destination);
  }
}

int Cell::NthLacking(const HostRun& run, int64_t n) const {
  if (is_partial || both.size() <= 1) {
    const auto position = static_cast<int>(run.begin + n);
    return position + SuppliedBefore(position + 1) - SuppliedBefore(run.begin);
  }
  return *std::ranges::partition_point(std::views::iota(run.begin, run.end), [&](int destination) {
    return LackingIn({.begin = run.begin, .end = destination + 1}) <= n;
  });
}

const HostReductions::ReducingHost* Cell::ReductionOn(const InBoth& host) const {
  const int number = sources.runs[host.source].host;
  if (cover.reducing_hosts.size() == sources.runs.size()) return &cover.reducing_hosts[host.source];
  const auto* found = std::ranges::lower_bound(cover.reducing_hosts, number, {},
                                               &HostReductions::ReducingHost::host);
  return found != cover.reducing_hosts.end() && found->host == number ? found : nullptr;
}

Slices Cell::SliceByPosition(Range range, const Side& side, int takers, int most_cycles) const {
  if (takers == 1) return OneSlice(0, range);
  const bool is_source = &side == &problem.source;
  const Tiling& other_tiles = (is_source ? problem.target : problem.source).tiles();
  const int other_tile = is_source ? target_tile : source_tile;
  if (problem.is_dense) {
    const int turn = other_tiles.turn(other_tile) % side.largest_group();
    return OneSlice(turn < takers ? turn : turn % takers, range);
  }
  const BoxView box = side.tiles().view(is_source ? source_tile : target_tile);
  const int64_t total = box.volume();
  const int64_t cycles = std::min<int64_t>(most_cycles, total / range.size());
  return SliceEvenly(range, PositionIn(box, other_tiles.view(other_tile)), total, takers * cycles,
                     takers);
}

}  // namespace dtensor
