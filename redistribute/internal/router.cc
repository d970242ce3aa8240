#include "dtensor/redistribute/internal/router.h"

#include <algorithm>

#include "dtensor/redistribute/internal/routes.h"

namespace dtensor {

void Router::Route(int source_tile, int target_tile, int lane, int64_t volume) {
  const Problem& problem = cell_.problem;
  cell_.source_tile = source_tile;
  cell_.target_tile = target_tile;
  cell_.volume = volume;
  cell_.SetSources(problem.source.IdOf(source_tile, lane));
  const int destinations = problem.target.IdOf(target_tile, lane);
  problem.identity_fill ? RouteToAddends(destinations) : RouteTo(destinations, {0, volume});
}

// One addend of a Partial target gets the value, and the rest keep the identity that they are
// filled with. It is the addend with the most ranks that hold something already.
void Router::RouteToAddends(int destinations) {
  const Problem& problem = cell_.problem;
  const Side& target = problem.target;
  const ReplicaGroup whole = target.GroupAt(destinations);
  cell_.SetDestinations(destinations);
  addends_.clear();
  for (const Cell::InBoth& both : cell_.both) addends_.push_back(whole[both.destination].addend);
  std::ranges::sort(addends_);
  int most = 0;
  int best_count = 0;  // The best addends collect at the front.
  for (int first = 0, last = 0; first < std::ssize(addends_); first = last) {
    const int addend = addends_[first];
    while (last < std::ssize(addends_) && addends_[last] == addend) ++last;
    if (last - first > most) best_count = 0;
    most = std::max(most, last - first);
    if (last - first == most) addends_[best_count++] = addend;
  }
  if (best_count == 0) {
    const int turn = problem.source.tiles().turn(cell_.source_tile) % target.largest_group();
    return RouteTo(Side::IdOfAddend(whole, cell_.is_partial ? turn % target.addend_count() : 0),
                   {0, cell_.volume});
  }
  // Equally good addends share the work of reducing. Copies don't change a max or a min, so there
  // every addend that has the value keeps it.
  const bool all_keep =
      most == whole.size() / target.addend_count() &&
      (problem.identity_fill == Reduction::kMax || problem.identity_fill == Reduction::kMin);
  for (int i = 0; i < (cell_.is_partial || all_keep ? best_count : 1); ++i) {
    RouteTo(Side::IdOfAddend(whole, addends_[i]),
            cell_.is_partial ? EvenPart(cell_.volume, best_count, i) : Range{0, cell_.volume});
  }
}

// A share has tens of thousands of cells, and calls between the routes would take a sixth of its
// time.
[[gnu::flatten]] void Router::RouteTo(int destinations, Range range) {
  if (range.empty()) return;
  cell_.SetDestinations(destinations);
  sink_.Begin(cell_, range);
  if (cell_.problem.short_route.kind == ShortRoute::kGrid) return RouteOnGrid(cell_, range, sink_);
  if (cell_.is_partial) return RouteReduction(cell_, range, sink_, owners_);
  if (std::ssize(cell_.both) == cell_.destinations.size()) return;
  CopyRoutes copies(cell_, sink_);
  RelayRoutes relays(cell_, sink_, copies);
  cell_.problem.may_relay&& relays.AreSourcesHot(range) ? relays.FromSources(range)
                                                        : copies.SendFromSources(range);
}

}  // namespace dtensor
