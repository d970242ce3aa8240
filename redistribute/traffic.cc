#include "dtensor/redistribute/traffic.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "dtensor/redistribute/router.h"

namespace dtensor {
namespace {

// Adds an amount to a whole span of one list at once, by noting only where the span starts and
// ends.
template <typename T>
class SpanTotals {
 public:
  explicit SpanTotals(const std::vector<T>& list) : list_(list) {}

  void Add(absl::Span<const T> span, int64_t amount) {
    if (changes_.empty()) changes_.resize(list_.size() + 1);
    changes_[span.begin() - list_.data()] += amount;
    changes_[span.end() - list_.data()] -= amount;
  }

  template <typename Visit>
  void ForEach(Visit visit) const {
    int64_t total = 0;
    for (size_t i = 0; i + 1 < changes_.size(); ++i) visit(list_[i], total += changes_[i]);
  }

 private:
  const std::vector<T>& list_;
  std::vector<int64_t> changes_;
};

// Counts elements.
class Counter final : public RouteSink {
 public:
  enum Credit { kBothCrews, kHoldersOnly, kWantersOnly };

  Counter(const Problem& problem, int ranks) : problem_(problem), target_(problem.target) {
    for (const Side* side : {&problem.source, &problem.target}) {
      for (const Member& member : side->members()) hosts_ = std::max(hosts_, member.host + 1);
    }
    traffic_.scratch_by_rank.resize(ranks);
  }

  // One-sided credit is for cells whose crews have no rank in common.
  void set_credit(Credit credit) {
    holders_count_ = credit != kWantersOnly;
    wanters_count_ = credit != kHoldersOnly;
  }

  void Keep(Range /*range*/, int /*rank*/) override {}

  void Copy(Stage stage, Range range, const Origin& from, absl::Span<const Member> to) override {
    StageTraffic& traffic = Reach(stage);
    const int64_t elements = range.size() * std::ssize(to);
    const bool crosses = from.host != to.front().host;
    if (from.place == Place::kTarget ? wanters_count_ : holders_count_) {
      traffic.sent_by_rank[from.rank] += elements;
      if (crosses) traffic.leaving_host[from.host] += elements;
    }
    if (!wanters_count_) return;
    received_[static_cast<int>(stage)].Add(to, range.size());
    if (crosses) traffic.entering_host[to.front().host] += elements;
  }

  void Reduce(Stage stage, Range range, const Origin& at, absl::Span<const int> team,
              absl::Span<const Origin> /*others: see ReduceOtherParts*/) override {
    if (!holders_count_) return;
    StageTraffic& traffic = Reach(stage);
    sent_[static_cast<int>(stage)].Add(team, range.size());
    traffic.sent_by_rank[at.rank] -= range.size();  // It is in its own team.
    traffic.received_by_rank[at.rank] += range.size() * (std::ssize(team) - 1);
    if (at.place == Place::kScratch) traffic_.scratch_by_rank[at.rank] += range.size();
  }

  bool EnterAlikeHosts(Stage stage, Range range, const Origin& from, const Crew& wanters,
                       Runs hosts, int index) override {
    Reach(After(stage));
    if (from.place == Place::kTarget ? wanters_count_ : holders_count_) {
      StageTraffic& traffic = Reach(stage);
      traffic.sent_by_rank[from.rank] += range.size() * (hosts.last - hosts.first);
      traffic.leaving_host[from.host] += range.size() * (hosts.last - hosts.first);
    }
    if (!wanters_count_) return true;
    std::vector<Entries>& entries = entries_[static_cast<int>(stage)];
    entries.resize(target_.members().size());
    Entries* own = &entries[wanters.members.data() - target_.members().data()];
    own[wanters.runs[hosts.first].begin + index].starting += range.size();
    own[wanters.runs[hosts.last - 1].begin + index].ending += range.size();
    return true;
  }

  bool CopyOnHost(Range range, absl::Span<const Member> holders, absl::Span<const int> copies,
                  absl::Span<const Member> wanters, absl::Span<const int> skipped) override {
    StageTraffic& traffic = Reach(Stage::kFirstCopy);
    for (size_t i = 0; holders_count_ && i < holders.size(); ++i)
      traffic.sent_by_rank[holders[i].rank] += range.size() * copies[i];
    if (!wanters_count_) return true;
    received_[static_cast<int>(Stage::kFirstCopy)].Add(wanters, range.size());
    for (const int rank : skipped) traffic.received_by_rank[rank] -= range.size();
    return true;
  }

  // Owners in one seat have the same leaders, so every part is counted once for all of them, at the
  // end. Each owner's own part is taken off beforehand.
  bool ReduceOtherParts(Range range, const Crew& holders, int owner) override {
    if (!holders_count_) return true;
    const Sites::Cover cover = problem_.sites.CoverOf(holders);
    StageTraffic& traffic = Reach(Stage::kReduce);
    const int values =
        problem_.hosts_reduce_first
            ? cover.part_count() - 1
            : problem_.source.addend_count() - cover.sites[cover.roles[owner].site].team_size;
    traffic.received_by_rank[holders[owner].rank] += range.size() * values;
    traffic.entering_host[holders[owner].host] += range.size() * values;
    led_[{holders.id, cover.SeatOf(owner)}] += range.size();
    CountLeader(holders, cover,
                cover.LeaderOf(cover.sites[cover.roles[owner].site].part, cover.SeatOf(owner)),
                -range.size());
    return true;
  }

  void Bound(int64_t elements) override {
    if (wanters_count_) traffic_.lower_bound += elements;
  }

  Traffic Finish() && {
    set_credit(kBothCrews);
    for (const auto& [owners, elements] : led_) {
      const Crew holders = problem_.source.CrewAt(owners.first);
      const Sites::Cover cover = problem_.sites.CoverOf(holders);
      for (int part = 0; part < cover.part_count(); ++part)
        CountLeader(holders, cover, cover.LeaderOf(part, owners.second), elements);
    }
    for (int index = 0; index < std::ssize(traffic_.stages); ++index) {
      for (int id = 0; !entries_[index].empty() && id < target_.crew_count(); ++id) {
        SettleEntries(index, target_.CrewAt(id));
      }
    }
    for (int index = 0; index < std::ssize(traffic_.stages); ++index) {
      StageTraffic& stage = traffic_.stages[index];
      received_[index].ForEach([&](const Member& member, int64_t total) {
        stage.received_by_rank[member.rank] += total;
      });
      sent_[index].ForEach([&](int rank, int64_t total) { stage.sent_by_rank[rank] += total; });
    }
    return std::move(traffic_);
  }

 private:
  // Elements that a wanter fetches for its host, noted at the first and last of the hosts alike.
  struct Entries {
    int64_t starting = 0;
    int64_t ending = 0;
  };

  // Makes room for every stage up to this one.
  StageTraffic& Reach(Stage stage) {
    while (std::ssize(traffic_.stages) <= static_cast<int>(stage)) {
      const std::vector<int64_t> by_rank(traffic_.scratch_by_rank.size());
      traffic_.stages.push_back(
          {by_rank, by_rank, std::vector<int64_t>(hosts_), std::vector<int64_t>(hosts_)});
      entries_.emplace_back();
      received_.emplace_back(target_.members());
      sent_.emplace_back(problem_.sites.team_ranks());
    }
    return traffic_.stages[static_cast<int>(stage)];
  }

  void CountLeader(const Crew& holders, const Sites::Cover& cover, int leader, int64_t elements) {
    const Origin at{holders[leader].rank, holders[leader].host, Place::kScratch};
    const Sites::Site& site = cover.sites[cover.roles[leader].site];
    const absl::Span<const int> team = problem_.sites.Team(site, cover.roles[leader].team);
    StageTraffic& traffic = Reach(Stage::kReduce);
    if (!problem_.hosts_reduce_first) {
      sent_[static_cast<int>(Stage::kReduce)].Add(team, elements);
      traffic.leaving_host[at.host] += elements * site.team_size;
      return;
    }
    if (site.team_size > 1) Reduce(Stage::kHostReduce, {0, elements}, at, team, {});
    traffic.sent_by_rank[at.rank] += elements;
    traffic.leaving_host[at.host] += elements;
  }

  void SettleEntries(int stage, const Crew& crew) {
    const Entries* own = &entries_[stage][crew.members.data() - target_.members().data()];
    std::vector<int64_t> running(crew.size());
    for (const HostRun& run : crew.runs) {
      for (int index = 0; index < run.size(); ++index) {
        const int rank = crew[run.begin + index].rank;
        const int64_t elements = running[index] += own[run.begin + index].starting;
        running[index] -= own[run.begin + index].ending;
        traffic_.stages[stage].received_by_rank[rank] += elements;
        traffic_.stages[stage].entering_host[run.host] += elements;
        received_[stage + 1].Add(crew.members.subspan(run.begin, run.size()), elements);
        traffic_.stages[stage + 1].received_by_rank[rank] -= elements;
        traffic_.stages[stage + 1].sent_by_rank[rank] += elements * (run.size() - 1);
      }
    }
  }

  const Problem& problem_;
  const Side& target_;
  int hosts_ = 0;
  Traffic traffic_;
  // These three are by stage.
  std::vector<std::vector<Entries>> entries_;
  std::vector<SpanTotals<Member>> received_;
  std::vector<SpanTotals<int>> sent_;
  // Elements reduced over several hosts, by crew and by the seat of their owners.
  std::map<std::pair<int, Sites::Seat>, int64_t> led_;
  bool holders_count_ = true;
  bool wanters_count_ = true;
};

// Counts one lane of a dense problem, which may have as many cells as the ranks squared.
//
// Nearly all of them are far: their crews share no rank, nor a host if there are several. What the
// holders of a far cell do depends only on the kind of its target tile, and what its wanters do
// only on the kind of its source tile. So volumes are added up by tile and kind, and each sum is
// routed once, as if it were one cell.
class DenseLane {
 public:
  DenseLane(const Problem& problem, int lane, Counter& counter)
      : problem_(problem),
        lane_(lane),
        counter_(counter),
        router_(problem, counter, {}),
        ndim_(problem.target.tiles().box(0).ndim()),
        by_target_(problem.target.tiles().size()) {
    const Side& target = problem.target;
    std::map<std::vector<int>, int> kinds;
    for (int tile = 0; tile < target.tiles().size(); ++tile) {
      by_target_[tile].kind = kinds.try_emplace(TraitsOf(tile), kinds.size()).first->second;
      for (const Member& member : target.CrewOf(tile, lane).members) {
        const size_t home = HomeOf(member);
        if (home >= tiles_by_home_.size()) tiles_by_home_.resize(home + 1);
        if (tiles_by_home_[home].empty() || tiles_by_home_[home].back() != tile) {
          tiles_by_home_[home].push_back(tile);
        }
      }
      for (int dim = 0; dim < ndim_; ++dim) {
        edges_.push_back(
            {target.tiles().box(tile).offsets[dim], target.tiles().box(tile).end(dim)});
      }
    }
    by_kind_.resize(kinds.size());
  }

  void Count() {
    const Tiling& tiles = problem_.source.tiles();
    std::vector<std::vector<int>> by_turn(problem_.target.largest_crew());
    for (int tile = 0; tile < tiles.size(); ++tile) {
      by_turn[tiles.turn(tile) % by_turn.size()].push_back(tile);
    }
    for (const std::vector<int>& alike : by_turn) {
      for (const int tile : alike) CountSourceTile(tile);
      counter_.set_credit(Counter::kWantersOnly);
      for (int tile = 0; !alike.empty() && tile < std::ssize(by_target_); ++tile) {
        Sum& sum = by_target_[tile].sum;
        if (sum.volume > 0) router_.Route(sum.example, tile, lane_, std::exchange(sum.volume, 0));
      }
    }
  }

 private:
  struct Sum {
    int64_t volume = 0;
    // The other tile of one of the cells.
    int example = 0;
  };
  struct TargetTile {
    Sum sum;
    int kind = 0;
    int near_source = -1;
  };

  int HomeOf(const Member& member) const {
    return problem_.has_one_host ? member.rank : member.host;
  }

  // All that the router reads of a far target tile to choose among holders.
  std::vector<int> TraitsOf(int tile) const {
    const Crew crew = problem_.target.CrewOf(tile, lane_);
    std::vector<int> traits = {problem_.source.addend_count() > 1
                                   ? problem_.target.tiles().turn(tile) %
                                         problem_.source.largest_crew()
                                   : 0};
    for (const HostRun& run : crew.runs) {
      traits.push_back(run.size());
      for (int at = run.begin; at < run.end; ++at) {
        const Problem::Seat& seat = problem_.seats[Side::IndexOf(crew[at].key)];
        traits.insert(traits.end(), {crew[at].addend, problem_.source.addend_count() > 1 ? 0
                                                      : problem_.has_one_host ? seat.on_host
                                                                              : seat.overall});
      }
    }
    return traits;
  }

  void CountSourceTile(int source_tile) {
    for (const Member& member : problem_.source.CrewOf(source_tile, lane_).members) {
      if (HomeOf(member) >= std::ssize(tiles_by_home_)) continue;
      for (const int tile : tiles_by_home_[HomeOf(member)]) {
        by_target_[tile].near_source = source_tile;
      }
    }
    counter_.set_credit(Counter::kBothCrews);
    const Box& box = problem_.source.tiles().box(source_tile);
    problem_.target.tiles().ForEachBlockNear(
        box, [&](int first, int last) { CountBlock(source_tile, box, first, last); });
    counter_.set_credit(Counter::kHoldersOnly);
    for (Sum& sum : by_kind_) {
      if (sum.volume > 0) {
        router_.Route(source_tile, sum.example, lane_, std::exchange(sum.volume, 0));
      }
    }
  }

  void CountBlock(int source_tile, const Box& box, int first, int last) {
    std::array<int64_t, Tiling::kBlockSize> volumes;
    volumes.fill(1);
    for (int dim = 0; dim < ndim_; ++dim) {
      const Range own{box.offsets[dim], box.end(dim)};
      const Range* other = &edges_[first * ndim_ + dim];
      for (int i = 0; i < last - first; ++i, other += ndim_) {
        volumes[i] *=
            std::max<int64_t>(0, std::min(own.end, other->end) - std::max(own.begin, other->begin));
      }
    }
    for (int tile = first; tile < last; ++tile) {
      const int64_t volume = volumes[tile - first];
      TargetTile& target = by_target_[tile];
      if (volume == 0) continue;
      if (target.near_source == source_tile) {
        router_.Route(source_tile, tile, lane_, volume);
        continue;
      }
      target.sum = {target.sum.volume + volume, source_tile};
      by_kind_[target.kind] = {by_kind_[target.kind].volume + volume, tile};
    }
  }

  const Problem& problem_;
  const int lane_;
  Counter& counter_;
  Router router_;
  const int ndim_;
  std::vector<Range> edges_;  // Of each target tile in each dim.
  std::vector<TargetTile> by_target_;
  std::vector<Sum> by_kind_;
  std::vector<std::vector<int>> tiles_by_home_;
};

void AddTimes(std::vector<int64_t>& totals, const std::vector<int64_t>& amounts, int64_t times) {
  totals.resize(std::max(totals.size(), amounts.size()));
  for (size_t i = 0; i < amounts.size(); ++i) totals[i] += amounts[i] * times;
}

// For routing that saw one host: everything crosses, from and to the rank's real host.
void MoveRanksToOwnHosts(const Hosts& hosts, StageTraffic& stage) {
  const int ranks = static_cast<int>(stage.sent_by_rank.size());
  stage.leaving_host.assign(ranks, 0);
  stage.entering_host.assign(ranks, 0);
  for (int rank = 0; rank < ranks; ++rank) {
    stage.leaving_host[hosts.HostOf(rank)] += stage.sent_by_rank[rank];
    stage.entering_host[hosts.HostOf(rank)] += stage.received_by_rank[rank];
  }
}

}  // namespace

void StageTraffic::Add(const StageTraffic& other, int64_t times) {
  AddTimes(sent_by_rank, other.sent_by_rank, times);
  AddTimes(received_by_rank, other.received_by_rank, times);
  AddTimes(leaving_host, other.leaving_host, times);
  AddTimes(entering_host, other.entering_host, times);
}

int64_t StageTraffic::Total() const {
  return std::reduce(received_by_rank.begin(), received_by_rank.end());
}
int64_t StageTraffic::CrossHostTotal() const {
  return std::reduce(entering_host.begin(), entering_host.end());
}

Traffic CountTraffic(const Plan& plan) {
  const Problem& problem = plan.problem();
  Counter counter(problem, plan.world_size());
  for (int lane = 0; lane < problem.source.lanes(); ++lane) {
    if (problem.is_dense) {
      DenseLane(problem, lane, counter).Count();
      continue;
    }
    Router router(problem, counter, {});
    for (int source_tile = 0; source_tile < problem.source.tiles().size(); ++source_tile) {
      problem.target.tiles().ForEachOverlap(problem.source.tiles().box(source_tile),
                                            [&](int target_tile, int64_t volume) {
                                              router.Route(source_tile, target_tile, lane, volume);
                                            });
    }
  }
  Traffic elements = std::move(counter).Finish();

  Traffic bytes{.lower_bound = elements.lower_bound * SizeOf(plan.dtype())};
  AddTimes(bytes.scratch_by_rank, elements.scratch_by_rank, SizeOf(plan.dtype()));
  for (int stage = 0; stage < std::ssize(elements.stages); ++stage) {
    if (problem.every_rank_has_own_host) {
      MoveRanksToOwnHosts(plan.options().hosts, elements.stages[stage]);
    }
    bytes.stages.emplace_back().Add(elements.stages[stage], SizeOf(plan.dtype()));
  }
  return bytes;
}

}  // namespace dtensor
