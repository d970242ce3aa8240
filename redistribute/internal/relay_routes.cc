#include <algorithm>
#include <bit>

#include "dtensor/redistribute/internal/routes.h"

namespace dtensor {
namespace {

// A tree is walked whole, even for one rank's share, so it is kept for sources with few tiles.
constexpr int kMostTilesForTrees = 8;

}  // namespace

// Whether `senders` who made `copies` of `range` between them would be hot.
bool RelayRoutes::IsTooMuch(Range range, int64_t copies, int64_t senders) const {
  return copies > 2 * senders &&
         range.size() * copies >
             2 * senders * cell_.problem.target.tiles().view(cell_.target_tile).volume();
}

bool RelayRoutes::AreSourcesHot(Range range) const {
  int64_t copies = cell_.host_count() - std::ssize(cell_.shared_hosts);
  for (const Cell::InBoth& host : cell_.shared_hosts) {
    const int lacking = cell_.LackingIn(cell_.destinations.runs[host.destination]);
    if (IsTooMuch(range, lacking, cell_.sources.runs[host.source].size())) return true;
    copies += lacking;
  }
  return IsTooMuch(range, copies, cell_.sources.size());
}

bool RelayRoutes::AreOwnersHot(Range range, int owners, const Member& first, FarHosts far) const {
  const int own_run = cell_.destinations.FindRun(first.host);
  const int64_t far_hosts = (cell_.host_count() - std::ssize(cell_.SuppliedHosts())) / far.step;
  const int near =
      own_run < 0 ? 0 : cell_.destinations.runs[own_run].size() - (cell_.both.empty() ? 0 : 1);
  return IsTooMuch(range, near + far_hosts, owners);
}

// With fewer elements than destinations, a share is too much for one rank to send to all the
// others.
bool RelayRoutes::NeedsTree() const {
  return cell_.problem.source.tiles().size() <= kMostTilesForTrees &&
         cell_.problem.target.tiles().view(cell_.target_tile).volume() <
             cell_.LackingIn({.begin = 0, .end = cell_.destinations.size()});
}

// Scatter, then all-gather: the sources send the cell once, a share to each destination that lacks
// it.
void RelayRoutes::FromSources(Range range) {
  if (NeedsTree()) {
    for (const Cell::InBoth& host : cell_.shared_hosts) {
      Descend(Stage::kFirstCopy, range, cell_.SourceAt(cell_.sources.runs[host.source].begin),
              cell_.destinations.runs[host.destination]);
    }
    return DescendFarHosts(range, cell_.SourceAt(cell_.sources.size() - 1), {});
  }
  const HostRun all{.begin = 0, .end = cell_.destinations.size()};
  for (const auto& [index, share] :
       cell_.SliceByPosition(range, cell_.problem.target, cell_.LackingIn(all), 1)) {
    const int relay = cell_.NthLacking(all, index);
    const int near = cell_.sources.FindRun(cell_.destinations[relay].host);
    const HostRun senders =
        near >= 0 ? cell_.sources.runs[near] : HostRun{.begin = 0, .end = cell_.sources.size()};
    sink_.FanOut(cell_, Stage::kFirstCopy, share,
                 cell_.SourceAt(senders.begin + index % senders.size()), relay, relay + 1);
    copies_.Spread(Stage::kSecondCopy, share, cell_.TargetAt(relay), {});
  }
}

// The same for a reduced value. Its owner scatters it once over its own host, and once over the
// rest.
void RelayRoutes::FromOwner(Range range, const Origin& owner, FarHosts far) {
  far.served_run = cell_.destinations.FindRun(owner.host);
  if (NeedsTree()) {
    if (far.served_run >= 0)
      Descend(Stage::kFirstCopy, range, owner, cell_.destinations.runs[far.served_run]);
    return DescendFarHosts(range, owner, far);
  }
  if (far.served_run >= 0) RelayOnHost(range, owner, cell_.destinations.runs[far.served_run]);
  const int runs = cell_.host_count();
  for (const auto& [index, share] :
       cell_.SliceByPosition(range, cell_.problem.target, cell_.destinations.size(), 1)) {
    int run = cell_.destinations.FindRun(cell_.destinations[index].host);
    for (int tried = 1; !IsFar(run, far); ++tried, run = (run + 1) % runs) {
      if (tried == runs) return;
    }
    const int relay =
        cell_.destinations.runs[run].begin + index % cell_.destinations.runs[run].size();
    sink_.FanOut(cell_, Stage::kFirstCopy, share, owner, relay, relay + 1);
    copies_.Spread(Stage::kSecondCopy, share, cell_.TargetAt(relay), far);
  }
}

void RelayRoutes::RelayOnHost(Range range, const Origin& owner, const HostRun& run) {
  const int skipped = owner.destination >= 0 ? owner.destination : run.end;
  const int others = run.size() - (owner.destination >= 0 ? 1 : 0);
  if (others == 0) return;
  for (const auto& [index, share] : cell_.SliceByPosition(range, cell_.problem.target, others, 1)) {
    const int relay = run.begin + index + (run.begin + index >= skipped ? 1 : 0);
    sink_.FanOut(cell_, Stage::kFirstCopy, share, owner, relay, relay + 1);
    sink_.FanOut(cell_, Stage::kSecondCopy, share, cell_.TargetAt(relay), run.begin, skipped);
    sink_.FanOut(cell_, Stage::kSecondCopy, share, cell_.TargetAt(relay), skipped + 1, run.end);
  }
}

// Sends the range down a binary tree of the destinations on one host. Returns the stage in which
// the last of them, a leaf, can pass it on.
Stage RelayRoutes::Descend(Stage stage, Range range, const Origin& from, const HostRun& run) {
  std::vector<int> heap;
  for (int destination = run.begin; destination < run.end; ++destination) {
    if (cell_.IsSupplied(destination) || destination == from.destination) continue;
    const Origin parent = heap.empty() ? from : cell_.TargetAt(heap[(heap.size() - 1) / 2]);
    heap.push_back(destination);
    sink_.FanOut(cell_, After(stage, std::bit_width(heap.size()) - 1), range, parent, destination,
                 destination + 1);
  }
  return After(stage, std::bit_width(heap.size()));
}

// A binary tree of hosts, each of which feeds its two children from a leaf of its own tree.
void RelayRoutes::DescendFarHosts(Range range, const Origin& from, FarHosts far) {
  std::vector<std::pair<Stage, Origin>> leaves;
  for (int run = 0; run < cell_.host_count(); ++run) {
    if (!IsFar(run, far)) continue;
    const auto [stage, parent] =
        leaves.empty() ? std::pair(Stage::kFirstCopy, from) : leaves[(leaves.size() - 1) / 2];
    leaves.emplace_back(Descend(stage, range, parent, cell_.destinations.runs[run]),
                        cell_.TargetAt(cell_.destinations.runs[run].end - 1));
  }
}

bool RelayRoutes::IsFar(int run, FarHosts far) const {
  return run != far.served_run && run % far.step == far.first &&
         !std::ranges::binary_search(cell_.SuppliedHosts(), run, {}, &Cell::InBoth::destination);
}

}  // namespace dtensor
