#include "dtensor/redistribute/internal/short_routes.h"

#include <algorithm>

#include "dtensor/redistribute/internal/routes.h"

namespace dtensor {
namespace {

// A share of a grid takes time in proportion to its ranks squared.
constexpr int64_t kMostRanks = 1024;
constexpr int64_t kMostBytes = 1 << 20;

// A plan can't know its links, so these are for TCP on a slow one, where more bytes cost most.
double EstimateMicroseconds(int steps, int messages_of_rank, double bytes_of_link) {
  return 20.0 * steps + 30.0 * messages_of_rank + bytes_of_link / 250;
}

// The one nearest to a square.
int WidthOfGrid(int ranks) {
  int width = 1;
  for (int divisor = 2; divisor * divisor <= ranks; ++divisor) {
    if (ranks % divisor == 0) width = divisor;
  }
  return width;
}

}  // namespace

bool ShortRoute::IsPossible(const Pattern& pattern, const RoutedHosts& hosts, int64_t bytes,
                            const PlanOptions& options) {
  if (!options.may_save_messages || options.is_in_place || !pattern.is_regular) return false;
  const int64_t ranks = pattern.SizeOf(pattern.changed);
  if (ranks <= 2 || ranks > kMostRanks || bytes > std::min(kMostBytes, options.memory_budget / 2))
    return false;
  if (pattern.changed == pattern.all_reduced)
    return hosts.every_rank_has_own_host || !hosts.has_one_host;
  return hosts.every_rank_has_own_host &&
         (pattern.changed == pattern.gathered || pattern.changed == pattern.scattered);
}

ShortRoute ShortRoute::For(const Problem& problem, DType dtype, const PlanOptions& options) {
  const Pattern& pattern = problem.pattern;
  // Finding the bytes takes time for each rank.
  if (problem.source.tiles().size() == 0 || !IsPossible(pattern, problem, 0, options)) return {};
  const bool gathers = pattern.changed == pattern.gathered,
             is_all_reduce = pattern.changed == pattern.all_reduced;
  const auto ranks = static_cast<int>(pattern.SizeOf(pattern.changed));
  const int64_t bytes =
      SizeOf(dtype) * (gathers ? problem.target : problem.source).LargestLocalTensor();
  if (!IsPossible(pattern, problem, bytes, options)) return {};
  // A rank with most of the tensor would send it to every peer.
  if (gathers && SizeOf(dtype) * problem.source.LargestLocalTensor() * ranks > 2 * bytes) return {};

  // With its header, and TCP's.
  const auto sent = static_cast<double>(std::max<int64_t>(bytes, 256));
  const int each = problem.every_rank_has_own_host ? 1 : problem.source.runs()[0].size();
  const int hosts = ranks / each, passes = is_all_reduce ? 2 : 1;
  ShortRoute best;
  // It must be clearly quicker than the route of the fewest bytes.
  double least = 0.95 * passes * EstimateMicroseconds(1, hosts - 1, sent * (hosts - 1) / hosts);
  const auto consider = [&](ShortRoute route, double microseconds) {
    // A round is sized for one tensor, and an all-reduce receives one from each peer at once.
    const int at_once = route.kind == kOneStep ? ranks : std::max(route.width, ranks / route.width);
    if (is_all_reduce && bytes * at_once > options.memory_budget / 8) return;
    if (microseconds < least) best = route, least = microseconds;
  };
  const bool may_use_grid =
      pattern.kept_replicas.empty() && !problem.is_dense && (gathers || problem.hosts_reduce_first);
  if (problem.every_rank_has_own_host) {
    if (is_all_reduce) consider({kOneStep}, EstimateMicroseconds(1, ranks - 1, sent * (ranks - 1)));
    const int width = WidthOfGrid(ranks), peers = width + ranks / width - 2;
    // A row's result in bf16 would be rounded once more.
    if (may_use_grid && width > 1 && (gathers || SizeOf(dtype) >= 4)) {
      consider({kGrid, width},
               EstimateMicroseconds(2, peers,
                                    is_all_reduce ? sent * peers : sent * (ranks - 1) / ranks));
    }
  } else if (may_use_grid && each > 1 && hosts > 1 &&
             std::ranges::all_of(problem.source.runs(),
                                 [&](const HostRun& run) { return run.size() == each; })) {
    consider({kGrid, each}, EstimateMicroseconds(1, hosts - 1, sent * each * (hosts - 1)));
  }
  return best;
}

void RouteOnGrid(const Cell& cell, Range range, RouteSink& sink) {
  const int width = cell.problem.short_route.width;
  if (cell.is_partial) {
    const bool is_all_reduce = cell.destinations.size() > 1;
    for (int column = 0; column < width; ++column) {
      const int owner = cell.both[0].source;
      if (is_all_reduce || column == owner % width)
        sink.ReduceInColumn(cell, range, column, is_all_reduce ? RouteSink::kEveryRow : owner);
    }
    return;
  }
  const int source = cell.both[0].destination, row = source - source % width;
  sink.FanOut(cell, Stage::kFirstCopy, range, cell.SourceAt(0), row, row + width);
  for (int at = 0; at < cell.destinations.size(); ++at) {
    const int relay = row + at % width;
    if (at == relay) continue;
    sink.FanOut(cell, Stage::kSecondCopy, range,
                relay == source ? cell.SourceAt(0) : cell.TargetAt(relay), at, at + 1);
  }
}

}  // namespace dtensor
