#include "dtensor/redistribute/internal/short_routes.h"

#include <algorithm>
#include <set>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/redistribute/internal/routes.h"

namespace dtensor {
namespace {

// A share of a grid takes time in proportion to its ranks squared.
constexpr int64_t kMostRanks = 1024;
constexpr int64_t kMostBytes = 1 << 20;
// A short route must be clearly quicker than the route of the fewest bytes.
constexpr double kMostShareOfTime = 0.95;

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

// How many ranks of a group share a host, or 0 unless all groups have such runs of one length.
int RanksOfEachHost(const DeviceMesh& mesh, const Hosts& hosts, const std::vector<int>& firsts,
                    const std::vector<int>& offsets) {
  int each = 0;
  std::vector<int> of_group;
  for (const int first : firsts) {
    of_group.clear();
    for (const int offset : offsets) of_group.push_back(hosts.HostOf(mesh.ranks()[first + offset]));
    if (each == 0) each = static_cast<int>(std::ranges::count(of_group, of_group[0]));
    for (size_t at = 0; at < of_group.size(); ++at) {
      if (of_group[at] != of_group[at - at % each]) return 0;
    }
    if (std::set(of_group.begin(), of_group.end()).size() * each != of_group.size()) return 0;
  }
  return each;
}

ShortRoute ForAllToAll(const Problem& problem, DType dtype, const PlanOptions& options) {
  const int64_t held = problem.source.LargestLocalTensor(),
                wanted = problem.target.LargestLocalTensor();
  const int64_t largest = std::max(held, wanted), bytes = largest * SizeOf(dtype);
  // Where a few ranks have most of the tensor, the rest have few peers anyway.
  if (largest > 2 * std::min(held, wanted) || problem.is_dense ||
      !ShortRoute::IsPossible(problem.pattern, problem, bytes, options))
    return {};
  const DeviceMesh& mesh = problem.pattern.from->mesh;
  const std::vector<int>& axes = problem.pattern.changed;
  const std::vector<int> firsts = AxisOffsets(mesh.shape(), IndicesExcept(mesh.ndim(), axes));
  ShortRoute route{.kind = ShortRoute::kGrid, .offsets = AxisOffsets(mesh.shape(), axes)};
  const auto ranks = static_cast<int>(route.offsets.size());
  const int each = problem.every_rank_has_own_host
                       ? 1
                       : RanksOfEachHost(mesh, problem.hosts, firsts, route.offsets);
  if (each == 0) return {};
  route.width = each > 1 ? each : WidthOfGrid(ranks);
  route.relayed_bound = held * route.width;
  if (route.relayed_bound * SizeOf(dtype) > options.memory_budget / 2) return {};

  const int height = ranks / route.width, near_peers = each > 1 ? 0 : route.width - 1;
  const auto sent = static_cast<double>(bytes * each);
  const double direct = EstimateMicroseconds(1, ranks - each, sent * (ranks - each) / ranks);
  const double relayed = EstimateMicroseconds(
      2, near_peers + height - 1, sent * near_peers / route.width + sent * (height - 1) / height);
  if (relayed >= kMostShareOfTime * direct) return {};
  route.positions.resize(mesh.size());
  for (const int first : firsts) {
    for (int at = 0; at < ranks; ++at) route.positions[first + route.offsets[at]] = at;
  }
  return route;
}

void RouteThroughRelay(const Cell& cell, Range range, RouteSink& sink) {
  const Problem& problem = cell.problem;
  const ShortRoute& route = problem.short_route;
  const int source = cell.sources[0].index, destination = cell.destinations[0].index;
  const int relay = route.RelayAt(source, route.ColumnOf(destination));
  if (relay == source || relay == destination) {
    return sink.FanOut(cell, relay == destination ? Stage::kFirstCopy : Stage::kSecondCopy, range,
                       cell.SourceAt(0), 0, 1);
  }
  const int rank = problem.pattern.from->mesh.ranks()[relay];
  sink.PassOn(cell, range, {rank, problem.hosts.HostOf(rank), Place::kScratch});
}

}  // namespace

bool ShortRoute::IsPossible(const Pattern& pattern, const RoutedHosts& hosts, int64_t bytes,
                            const PlanOptions& options) {
  if (!options.may_save_messages || options.is_in_place ||
      !(pattern.is_regular || pattern.is_all_to_all))
    return false;
  const int64_t ranks = pattern.SizeOf(pattern.changed);
  if (ranks <= 2 || ranks > kMostRanks || bytes > std::min(kMostBytes, options.memory_budget / 2))
    return false;
  const bool crosses_hosts = hosts.every_rank_has_own_host || !hosts.has_one_host;
  if (pattern.is_all_to_all) return crosses_hosts && pattern.kept_replicas.empty();
  if (pattern.changed == pattern.all_reduced) return crosses_hosts;
  return hosts.every_rank_has_own_host &&
         (pattern.changed == pattern.gathered || pattern.changed == pattern.scattered);
}

ShortRoute ShortRoute::For(const Problem& problem, DType dtype, const PlanOptions& options) {
  const Pattern& pattern = problem.pattern;
  // Finding the bytes takes time for each rank.
  if (problem.source.tiles().size() == 0 || !IsPossible(pattern, problem, 0, options)) return {};
  if (pattern.is_all_to_all) return ForAllToAll(problem, dtype, options);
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
  double least =
      kMostShareOfTime * passes * EstimateMicroseconds(1, hosts - 1, sent * (hosts - 1) / hosts);
  const auto consider = [&](const ShortRoute& route, double microseconds) {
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
  if (cell.problem.short_route.has_relays()) return RouteThroughRelay(cell, range, sink);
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
