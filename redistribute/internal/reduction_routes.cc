#include "dtensor/redistribute/internal/routes.h"

namespace dtensor {
namespace {

// `owners` are positions among the sources. With `into_targets`, they are destinations too.
void ReduceAmong(const Cell& cell, Range range, RouteSink& sink, absl::Span<const int> owners,
                 bool into_targets, int most_cycles, FarHosts far) {
  const Problem& problem = cell.problem;
  const int count = static_cast<int>(owners.size());
  if (into_targets && cell.destinations.size() == 1) {
    sink.BeginShare(cell, range, 0);
    return sink.Reduce(cell, range, owners.front(), Place::kTarget);
  }
  const Slices shares = into_targets
                            ? SliceEvenly(range, -range.begin, range.size(), count, count)
                            : cell.SliceByPosition(range, problem.source, count, most_cycles);
  const Place place = into_targets ? Place::kTarget : Place::kScratch;
  CopyRoutes copies(cell, sink);
  RelayRoutes relays(cell, sink, copies);
  const bool is_relayed =
      problem.may_relay &&
      relays.AreOwnersHot(range, into_targets ? count : static_cast<int>(shares.size()),
                          cell.sources[owners.front()], far);
  for (const auto& [index, share] : shares) {
    const Member& owner = cell.sources[owners[index]];
    const Origin origin{
        owner.rank, owner.host, place,
        into_targets ? cell.destinations.Find(problem.target.KeyOf(owner.rank)) : -1};
    sink.BeginShare(cell, share, index);
    sink.Reduce(cell, share, owners[index], place);
    is_relayed ? relays.FromOwner(share, origin, far)
               : copies.Spread(Stage::kFirstCopy, share, origin, far);
  }
}

// Each of the shared hosts has every addend, so it reduces for itself and nothing crosses. They add
// in the same order, and get the same bits.
void ReduceOnEachHost(const Cell& cell, Range range, RouteSink& sink,
                      absl::Span<const int> owners) {
  if (cell.problem.reduces_everywhere && std::ssize(owners) == cell.destinations.size()) {
    for (const int owner : owners) {
      sink.BeginShare(cell, range, owner);
      sink.Reduce(cell, range, owner, Place::kTarget);
    }
    return;
  }
  const int hosts = static_cast<int>(cell.shared_hosts.size());
  for (int i = 0; i < hosts; ++i) {
    const HostReductions::ReducingHost& host = *cell.ReductionOn(cell.shared_hosts[i]);
    size_t count = 0;
    while (count < owners.size() && cell.sources[owners[count]].host == host.host) ++count;
    ReduceAmong(cell, range, sink, count > 0 ? owners.first(count) : cell.cover.ReducersOf(host),
                /*into_targets=*/count > 0, static_cast<int>(cell.cover.reducing_hosts.size()),
                {i, hosts});
    owners.remove_prefix(count);
  }
}

}  // namespace

void RouteReduction(const Cell& cell, Range range, RouteSink& sink, std::vector<int>& owners) {
  const HostReductions::Cover& cover = cell.cover;
  if (cell.shared_hosts.empty())
    return ReduceAmong(cell, range, sink, cover.reducers, /*into_targets=*/false, 1, {});
  owners.clear();
  for (const Cell::InBoth& both : cell.both) {
    if (cover.roles[both.source].reducing_host >= 0) owners.push_back(both.source);
  }
  if (cover.part_count() == 1) return ReduceOnEachHost(cell, range, sink, owners);
  if (!owners.empty()) return ReduceAmong(cell, range, sink, owners, /*into_targets=*/true, 1, {});
  for (const Cell::InBoth& host : cell.shared_hosts) {
    for (const int reducer : cover.ReducersOf(*cell.ReductionOn(host))) owners.push_back(reducer);
  }
  ReduceAmong(cell, range, sink, owners, /*into_targets=*/false,
              static_cast<int>(cover.reducing_hosts.size()), {});
}

}  // namespace dtensor
