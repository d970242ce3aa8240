// How addends become finished values. Each element has an owner, which holds an addend and, where
// it can, also wants the result.

#include <algorithm>

#include "dtensor/redistribute/router.h"

namespace dtensor {

void Router::ReduceAndDeliver(Range range) {
  // The hosts that both want the cell and are sites for it.
  std::erase_if(shared_hosts_, [&](const SharedHost& host) { return SiteOn(host) == nullptr; });
  owners_.clear();
  for (const Both& both : both_) {
    if (cover_.roles[both.holder].site >= 0) owners_.push_back(both.holder);
  }
  const int site_count = static_cast<int>(cover_.sites.size());

  if (shared_hosts_.empty()) {
    return ReduceAmong(range, cover_.servers, /*owners_want=*/false, 1, {});
  }
  if (cover_.part_count() == 1) return ReduceOnEachHost(range);
  if (!owners_.empty()) return ReduceAmong(range, owners_, /*owners_want=*/true, 1, {});
  for (const SharedHost& host : shared_hosts_) {
    for (const int server : cover_.ServersOf(*SiteOn(host))) owners_.push_back(server);
  }
  ReduceAmong(range, owners_, /*owners_want=*/false, site_count, {});
}

const Sites::Site* Router::SiteOn(const SharedHost& host) const {
  const int number = holders_.runs[host.holder].host;
  const auto* site = std::ranges::lower_bound(cover_.sites, number, {}, &Sites::Site::host);
  return site != cover_.sites.end() && site->host == number ? site : nullptr;
}

// Each of these hosts has every addend, so it reduces for itself and nothing crosses. They add in
// the same order, and get the same bits.
void Router::ReduceOnEachHost(Range range) {
  if (problem_.source.addend_count() == 2 && std::ssize(owners_) == wanters_.size()) {
    // Reading the one other addend costs no more than reading the result would, and saves a step.
    for (const int owner : owners_) {
      OpenWindow(range, owner);
      ReduceAt(range, owner, Place::kTarget);
    }
    return;
  }
  const int hosts = static_cast<int>(shared_hosts_.size());
  absl::Span<const int> later_owners = owners_;
  for (int i = 0; i < hosts; ++i) {
    const Sites::Site& site = *SiteOn(shared_hosts_[i]);
    size_t count = 0;
    while (count < later_owners.size() && holders_[later_owners[count]].host == site.host) ++count;
    ReduceAmong(range, count > 0 ? later_owners.first(count) : cover_.ServersOf(site),
                /*owners_want=*/count > 0, static_cast<int>(cover_.sites.size()), {i, hosts});
    later_owners.remove_prefix(count);
  }
}

void Router::ReduceAmong(Range range, absl::Span<const int> owners, bool owners_want,
                         int most_cycles, Audience audience) {
  const int count = static_cast<int>(owners.size());
  Slices shares;
  if (owners_want) {
    SliceEvenly(range, -range.begin, range.size(), count, count, shares);
  } else {
    shares = SliceByPosition(range, problem_.source, source_tile_, count, most_cycles);
  }
  const Place place = owners_want ? Place::kTarget : Place::kScratch;
  const bool relays = problem_.may_relay &&
                      AreOwnersHot(range, owners_want ? count : static_cast<int>(shares.size()),
                                   holders_[owners.front()], audience);
  for (const auto& [index, share] : shares) {
    const Member& owner = holders_[owners[index]];
    const Origin origin{owner.rank, owner.host, place,
                        owners_want ? wanters_.Find(problem_.target.KeyOf(owner.rank)) : -1};
    OpenWindow(share, index);
    ReduceAt(share, owners[index], place);
    relays ? RelayFromOwner(share, origin, audience)
           : Spread(Stage::kFirstCopy, share, origin, audience);
  }
}

// Shares smaller than the number of rounds are spread over them by `salt`.
void Router::OpenWindow(Range share, int salt) {
  if (options_.rounds == 1) return;
  const Range part =
      EvenPart(share.size(), options_.rounds,
               (options_.round + source_tile_ + target_tile_ + salt) % options_.rounds);
  window_ = {share.begin + part.begin, share.begin + part.end};
}

void Router::ReduceAt(Range range, int owner, Place place) {
  const Sites::Role& role = cover_.roles[owner];
  const Sites::Site& home = cover_.sites[role.site];
  leaders_.clear();
  if (Follows(holders_[owner].rank)) {
    const bool is_taken = cover_.part_count() > 1 && sink_.ReduceOtherParts(range, holders_, owner);
    for (int part = 0; !is_taken && part < cover_.part_count(); ++part) {
      if (part != home.part) CollectPart(range, part, owner);
    }
  } else if (focus_holder_ >= 0 && cover_.roles[focus_holder_].site >= 0) {
    const int part = cover_.sites[cover_.roles[focus_holder_].site].part;
    if (part != home.part) CollectPart(range, part, owner);
    std::erase_if(leaders_, [&](const Origin& leader) { return leader.rank != options_.focus; });
  }
  Combine(Stage::kReduce, range, {holders_[owner].rank, holders_[owner].host, place}, home,
          role.team, leaders_);
}

// Adds to `leaders_` where the owner reads one part: its result on one of its sites, or its
// addends.
void Router::CollectPart(Range range, int part, int owner) {
  const int leader = cover_.LeaderOf(part, cover_.SeatOf(owner));
  const Sites::Site& site = cover_.sites[cover_.roles[leader].site];
  if (site.team_size == 1 || !problem_.hosts_reduce_first) {
    for (const int rank : problem_.sites.Team(site, cover_.roles[leader].team))
      leaders_.push_back({rank, site.host, Place::kSource});
    return;
  }
  const Origin at{holders_[leader].rank, site.host, Place::kScratch};
  Combine(Stage::kHostReduce, range, at, site, cover_.roles[leader].team, {});
  leaders_.push_back(at);
}

void Router::Combine(Stage stage, Range range, const Origin& at, const Sites::Site& site,
                     int team_index, absl::Span<const Origin> others) {
  range = Clip(range);
  absl::Span<const int> team = problem_.sites.Team(site, team_index);
  if (!Follows(at.rank)) {
    const size_t slot = focus_holder_ >= 0 ? cover_.roles[focus_holder_].slot : team.size();
    team = slot < team.size() && team[slot] == options_.focus ? team.subspan(slot, 1)
                                                              : absl::Span<const int>();
  }
  if (!range.empty() && !(team.empty() && others.empty())) {
    sink_.Reduce(stage, range, at, team, others);
  }
}

}  // namespace dtensor
