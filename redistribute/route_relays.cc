// How a few ranks feed many, without any of them sending more than twice what one wanter receives.

#include <algorithm>
#include <bit>

#include "dtensor/redistribute/router.h"

namespace dtensor {
namespace {

// A tree is walked whole, even for one rank's share, so it is kept for sources with few tiles.
constexpr int kMostTilesForTrees = 8;

}  // namespace

// Whether `senders` who made `copies` of `range` between them would be hot.
bool Router::IsTooMuch(Range range, int64_t copies, int64_t senders) const {
  return range.size() * copies > 2 * senders * problem_.target.tiles().box(target_tile_).volume();
}

bool Router::AreHoldersHot(Range range) const {
  int64_t copies = std::ssize(wanters_.runs) - std::ssize(shared_hosts_);
  for (const SharedHost& host : shared_hosts_) {
    const int lacking = LackingIn(wanters_.runs[host.wanter]);
    if (IsTooMuch(range, lacking, holders_.runs[host.holder].size())) return true;
    copies += lacking;
  }
  return IsTooMuch(range, copies, holders_.size());
}

bool Router::AreOwnersHot(Range range, int owners, const Member& first, Audience audience) const {
  const int own_run = wanters_.FindRun(first.host);
  const int64_t far_hosts =
      (std::ssize(wanters_.runs) - std::ssize(SuppliedHosts())) / audience.step;
  const int near = own_run < 0 ? 0 : wanters_.runs[own_run].size() - (both_.empty() ? 0 : 1);
  return IsTooMuch(range, near + far_hosts, owners);
}

// With fewer elements than wanters, a share is too much for one rank to send to all the others.
bool Router::NeedsTree() const {
  return problem_.source.tiles().size() <= kMostTilesForTrees &&
         problem_.target.tiles().box(target_tile_).volume() <
             LackingIn({.begin = 0, .end = wanters_.size()});
}

// Scatter, then all-gather: the holders send the cell once, a share to each wanter that lacks it.
void Router::RelayFromHolders(Range range) {
  if (NeedsTree()) {
    for (const SharedHost& host : shared_hosts_) {
      Descend(Stage::kFirstCopy, range, SourceOf(holders_.runs[host.holder].begin),
              wanters_.runs[host.wanter]);
    }
    return DescendFarHosts(range, SourceOf(holders_.size() - 1), {});
  }
  const HostRun all{.begin = 0, .end = wanters_.size()};
  for (const auto& [index, share] :
       SliceByPosition(range, problem_.target, target_tile_, LackingIn(all), 1)) {
    const int relay = NthLacking(all, index);
    const int near = holders_.FindRun(wanters_[relay].host);
    const HostRun senders =
        near >= 0 ? holders_.runs[near] : HostRun{.begin = 0, .end = holders_.size()};
    FanOut(Stage::kFirstCopy, share, SourceOf(senders.begin + index % senders.size()), relay,
           relay + 1);
    Spread(Stage::kSecondCopy, share, TargetOf(relay), {});
  }
}

// The same for a reduced value. Its owner scatters it once over its own host, and once over the
// rest.
void Router::RelayFromOwner(Range range, const Origin& owner, Audience audience) {
  audience.served_run = wanters_.FindRun(owner.host);
  if (NeedsTree()) {
    if (audience.served_run >= 0)
      Descend(Stage::kFirstCopy, range, owner, wanters_.runs[audience.served_run]);
    return DescendFarHosts(range, owner, audience);
  }
  if (audience.served_run >= 0) RelayOnHost(range, owner, wanters_.runs[audience.served_run]);
  const int runs = static_cast<int>(wanters_.runs.size());
  for (const auto& [index, share] :
       SliceByPosition(range, problem_.target, target_tile_, wanters_.size(), 1)) {
    int run = wanters_.FindRun(wanters_[index].host);
    for (int tried = 1; !IsFar(run, audience); ++tried, run = (run + 1) % runs) {
      if (tried == runs) return;
    }
    const int relay = wanters_.runs[run].begin + index % wanters_.runs[run].size();
    FanOut(Stage::kFirstCopy, share, owner, relay, relay + 1);
    Spread(Stage::kSecondCopy, share, TargetOf(relay), audience);
  }
}

void Router::RelayOnHost(Range range, const Origin& owner, const HostRun& run) {
  const int skipped = owner.wanter >= 0 ? owner.wanter : run.end;
  const int others = run.size() - (owner.wanter >= 0 ? 1 : 0);
  if (others == 0) return;
  for (const auto& [index, share] :
       SliceByPosition(range, problem_.target, target_tile_, others, 1)) {
    const int relay = run.begin + index + (run.begin + index >= skipped ? 1 : 0);
    FanOut(Stage::kFirstCopy, share, owner, relay, relay + 1);
    FanOut(Stage::kSecondCopy, share, TargetOf(relay), run.begin, skipped);
    FanOut(Stage::kSecondCopy, share, TargetOf(relay), skipped + 1, run.end);
  }
}

// Sends the range down a binary tree of the wanters on one host. Returns the stage in which the
// last of them, a leaf, can pass it on.
Stage Router::Descend(Stage stage, Range range, const Origin& from, const HostRun& run) {
  std::vector<int> heap;
  for (int wanter = run.begin; wanter < run.end; ++wanter) {
    if (Holds(wanter) || wanter == from.wanter) continue;
    const Origin parent = heap.empty() ? from : TargetOf(heap[(heap.size() - 1) / 2]);
    heap.push_back(wanter);
    FanOut(After(stage, std::bit_width(heap.size()) - 1), range, parent, wanter, wanter + 1);
  }
  return After(stage, std::bit_width(heap.size()));
}

// A binary tree of hosts, each of which feeds its two children from a leaf of its own tree.
void Router::DescendFarHosts(Range range, const Origin& from, Audience audience) {
  std::vector<std::pair<Stage, Origin>> leaves;
  for (int run = 0; run < std::ssize(wanters_.runs); ++run) {
    if (!IsFar(run, audience)) continue;
    const auto [stage, parent] =
        leaves.empty() ? std::pair(Stage::kFirstCopy, from) : leaves[(leaves.size() - 1) / 2];
    leaves.emplace_back(Descend(stage, range, parent, wanters_.runs[run]),
                        TargetOf(wanters_.runs[run].end - 1));
  }
}

bool Router::IsFar(int run, Audience audience) const {
  return run != audience.served_run && run % audience.step == audience.first &&
         !std::ranges::binary_search(SuppliedHosts(), run, {}, &SharedHost::wanter);
}

}  // namespace dtensor
