#pragma once

#include <cstdint>
#include <vector>

#include "dtensor/redistribute/internal/route_sink.h"

namespace dtensor {

// Decides how each cell travels; docs/architecture.md gives the rules. It doesn't know what its
// sink does with a route: list it, find one rank's share of it, or count it.
class Router {
 public:
  Router(const Problem& problem, RouteSink& sink) : cell_(problem), sink_(sink) {}

  // In a dense problem the route depends on the cell's `volume`, but not on where the cell lies.
  void Route(int source_tile, int target_tile, int lane, int64_t volume);

 private:
  // `destinations` is the id of a group.
  void RouteToAddends(int destinations);
  void RouteTo(int destinations, Range range);

  Cell cell_;
  RouteSink& sink_;
  // Reused, so that routing a cell allocates nothing.
  std::vector<int> addends_;
  std::vector<int> owners_;
};

}  // namespace dtensor
