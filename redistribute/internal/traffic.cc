#include "dtensor/redistribute/internal/traffic.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "dtensor/redistribute/internal/kind_overlaps.h"
#include "dtensor/redistribute/internal/router.h"

namespace dtensor {
namespace {

// Adds an amount to a whole span of one list at once, by noting only where the span starts and
// ends.
template <typename T>
class SpanTotals {
 public:
  explicit SpanTotals(const PooledVector<T>& list) : list_(list) {}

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
  const PooledVector<T>& list_;
  std::vector<int64_t> changes_;
};

// Counts elements.
class TrafficCounter final : public RouteSink {
 public:
  enum Credit { kBothGroups, kSourcesOnly, kDestinationsOnly };

  TrafficCounter(const Problem& problem, int ranks) : problem_(problem), target_(problem.target) {
    for (const Side* side : {&problem.source, &problem.target}) {
      for (const Member& member : side->members()) hosts_ = std::max(hosts_, member.host + 1);
    }
    // A relay may hold nothing.
    if (problem.short_route.has_relays()) {
      for (const int rank : problem.pattern.from->mesh.ranks())
        hosts_ = std::max(hosts_, problem.hosts.HostOf(rank) + 1);
    }
    traffic_.scratch_by_rank.resize(ranks);
  }

  // One-sided credit is for cells whose groups have no rank in common.
  void set_credit(Credit credit) {
    sources_count_ = credit != kDestinationsOnly;
    destinations_count_ = credit != kSourcesOnly;
  }

  // No plan receives fewer elements than the bound.
  void Begin(const Cell& cell, Range range) override {
    if (!destinations_count_) return;
    const int64_t supplied = cell.is_partial ? !cell.both.empty() : std::ssize(cell.both);
    traffic_.lower_bound +=
        range.size() * (problem_.source.addend_count() - 1 + cell.destinations.size() - supplied);
  }

  void Copy(Stage stage, Range range, const Origin& from, absl::Span<const Member> to) override {
    StageTraffic& traffic = Reach(stage);
    const int64_t elements = range.size() * std::ssize(to);
    const bool crosses = from.host != to.front().host;
    if (from.place == Place::kTarget ? destinations_count_ : sources_count_) {
      traffic.sent_by_rank[from.rank] += elements;
      if (crosses) traffic.leaving_host[from.host] += elements;
    }
    if (!destinations_count_) return;
    received_[static_cast<int>(stage)].Add(to, range.size());
    if (crosses) traffic.entering_host[to.front().host] += elements;
  }

  void Combine(Stage stage, Range range, const Origin& at, absl::Span<const int> addend_set,
               absl::Span<const Origin> others) override {
    if (!sources_count_) return;
    StageTraffic& traffic = Reach(stage);
    if (!addend_set.empty()) {
      sent_[static_cast<int>(stage)].Add(addend_set, range.size());
      traffic.sent_by_rank[at.rank] -= range.size();  // It is in its own addend set.
      traffic.received_by_rank[at.rank] += range.size() * (std::ssize(addend_set) - 1);
    }
    for (const Origin& other : others) {
      if (other.rank == at.rank) continue;
      traffic.sent_by_rank[other.rank] += range.size();
      traffic.received_by_rank[at.rank] += range.size();
      if (other.host == at.host) continue;
      traffic.leaving_host[other.host] += range.size();
      traffic.entering_host[at.host] += range.size();
    }
    if (at.place == Place::kScratch) traffic_.scratch_by_rank[at.rank] += range.size();
  }

  void Enter(const Cell& cell, Stage stage, Range range, const Origin& from, Runs hosts,
             int index) override {
    const ReplicaGroup& destinations = cell.destinations;
    Reach(After(stage));
    if (from.place == Place::kTarget ? destinations_count_ : sources_count_) {
      StageTraffic& traffic = Reach(stage);
      traffic.sent_by_rank[from.rank] += range.size() * (hosts.last - hosts.first);
      traffic.leaving_host[from.host] += range.size() * (hosts.last - hosts.first);
    }
    if (!destinations_count_) return;
    std::vector<Entries>& entries = entries_[static_cast<int>(stage)];
    entries.resize(target_.members().size());
    Entries* own = &entries[destinations.members.data() - target_.members().data()];
    own[destinations.runs[hosts.first].begin + index].starting += range.size();
    own[destinations.runs[hosts.last - 1].begin + index].ending += range.size();
  }

  // Rows may interleave, so that counting one destination at a time would be quadratic in the
  // ranks.
  void CopyByRows(const Cell& cell, Range range, const HostRun& sources,
                  const HostRun& run) override {
    if (run.size() < 4 * sources.size()) return RouteSink::CopyByRows(cell, range, sources, run);
    const auto sender_of = [&](int at) { return cell.ReplicaReadBy(at).on_host % sources.size(); };
    const auto [readers, is_new] = readers_.try_emplace({&run, sources.size()}, sources.size());
    for (int at = run.begin; is_new && at < run.end; ++at) ++readers->second[sender_of(at)];
    StageTraffic& traffic = Reach(Stage::kFirstCopy);
    const int64_t sent = sources_count_ ? range.size() : 0;
    const int64_t received = destinations_count_ ? range.size() : 0;
    for (int i = 0; i < sources.size(); ++i)
      traffic.sent_by_rank[cell.sources[sources.begin + i].rank] += sent * readers->second[i];
    received_[static_cast<int>(Stage::kFirstCopy)].Add(
        cell.destinations.members.subspan(run.begin, run.size()), received);
    for (int both = cell.SuppliedBefore(run.begin); both < cell.SuppliedBefore(run.end); ++both) {
      const int at = cell.both[both].destination;
      traffic.sent_by_rank[cell.sources[sources.begin + sender_of(at)].rank] -= sent;
      traffic.received_by_rank[cell.destinations[at].rank] -= received;
    }
  }

  // Owners in one place have the same leaders, so every part is counted once for all of them, at
  // the end. Each owner's own part is taken off beforehand.
  void Reduce(const Cell& cell, Range range, int owner, Place place) override {
    if (!sources_count_) return;
    ReduceParts(cell, range, owner, place, {});
    const HostReductions::Cover& cover = cell.cover;
    if (cover.part_count() == 1) return;
    StageTraffic& traffic = Reach(Stage::kReduce);
    const int values = problem_.hosts_reduce_first
                           ? cover.part_count() - 1
                           : problem_.source.addend_count() - cover.HostOf(owner).set_size;
    traffic.received_by_rank[cell.sources[owner].rank] += range.size() * values;
    traffic.entering_host[cell.sources[owner].host] += range.size() * values;
    led_[{cell.sources.id, cover.PlaceOf(owner)}] += range.size();
    CountLeader(cell.sources, cover, cover.LeaderOf(cover.HostOf(owner).part, cover.PlaceOf(owner)),
                -range.size());
  }

  Traffic Finish() && {
    set_credit(kBothGroups);
    for (const auto& [owners, elements] : led_) {
      const ReplicaGroup sources = problem_.source.GroupAt(owners.first);
      const HostReductions::Cover cover = problem_.host_reductions.CoverOf(sources);
      for (int part = 0; part < cover.part_count(); ++part)
        CountLeader(sources, cover, cover.LeaderOf(part, owners.second), elements);
    }
    for (int index = 0; index < std::ssize(traffic_.stages); ++index) {
      for (int id = 0; !entries_[index].empty() && id < target_.group_count(); ++id) {
        SettleEntries(index, target_.GroupAt(id));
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
  // Elements that a destination fetches for its host, noted at the first and last of the hosts
  // alike.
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
      sent_.emplace_back(problem_.host_reductions.set_ranks());
    }
    return traffic_.stages[static_cast<int>(stage)];
  }

  void CountLeader(const ReplicaGroup& sources, const HostReductions::Cover& cover, int leader,
                   int64_t elements) {
    const Origin at{sources[leader].rank, sources[leader].host, Place::kScratch};
    const HostReductions::ReducingHost& reducing_host = cover.HostOf(leader);
    const absl::Span<const int> addend_set =
        problem_.host_reductions.AddendSet(reducing_host, cover.roles[leader].addend_set);
    StageTraffic& traffic = Reach(Stage::kReduce);
    if (!problem_.hosts_reduce_first) {
      sent_[static_cast<int>(Stage::kReduce)].Add(addend_set, elements);
      traffic.leaving_host[at.host] += elements * reducing_host.set_size;
      return;
    }
    if (reducing_host.set_size > 1) Combine(Stage::kHostReduce, {0, elements}, at, addend_set, {});
    traffic.sent_by_rank[at.rank] += elements;
    traffic.leaving_host[at.host] += elements;
  }

  void SettleEntries(int stage, const ReplicaGroup& group) {
    const Entries* own = &entries_[stage][group.members.data() - target_.members().data()];
    std::vector<int64_t> running(group.size());
    for (const HostRun& run : group.runs) {
      for (int index = 0; index < run.size(); ++index) {
        const int rank = group[run.begin + index].rank;
        const int64_t elements = running[index] += own[run.begin + index].starting;
        running[index] -= own[run.begin + index].ending;
        traffic_.stages[stage].received_by_rank[rank] += elements;
        traffic_.stages[stage].entering_host[run.host] += elements;
        received_[stage + 1].Add(group.members.subspan(run.begin, run.size()), elements);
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
  // Elements reduced over several hosts, by group and by the place of their owners.
  std::map<std::pair<int, HostReductions::OwnerPlace>, int64_t> led_;
  // For a run of destinations and a number of sources: how many of them read each source.
  std::map<std::pair<const HostRun*, int>, std::vector<int>> readers_;
  bool sources_count_ = true;
  bool destinations_count_ = true;
};

// Counts one lane of a dense problem, which may have as many cells as the ranks squared.
//
// Nearly all of them are far: their groups share no rank, nor a host if there are several. What the
// sources of a far cell do depends only on the kind of its target tile, and what its destinations
// do only on the kind of its source tile. So a tile's far cells with each kind are routed once, as
// if they were one cell.
class DenseLane {
 public:
  DenseLane(const Problem& problem, int lane, TrafficCounter& counter)
      : problem_(problem), lane_(lane), counter_(counter), router_(problem, counter) {}

  void Count() {
    const Side &source = problem_.source, &target = problem_.target;
    std::map<std::vector<int>, int> numbers;
    std::vector<int> target_kinds, source_kinds, traits;
    for (int tile = 0; tile < target.tiles().size(); ++tile) {
      FindTraits(tile, traits);
      target_kinds.push_back(numbers.try_emplace(traits, numbers.size()).first->second);
    }
    for (int tile = 0; tile < source.tiles().size(); ++tile)
      source_kinds.push_back(source.tiles().turn(tile) % target.largest_group());

    const auto route = [&](TrafficCounter::Credit credit, int from, int to, int64_t volume) {
      counter_.set_credit(credit);
      router_.Route(from, to, lane_, volume);
    };
    ForEachSum(source, target, target_kinds, [&](int from, int to, int64_t volume, bool is_near) {
      route(is_near ? TrafficCounter::kBothGroups : TrafficCounter::kSourcesOnly, from, to, volume);
    });
    ForEachSum(target, source, source_kinds, [&](int to, int from, int64_t volume, bool is_near) {
      if (!is_near) route(TrafficCounter::kDestinationsOnly, from, to, volume);
    });
  }

 private:
  int HomeOf(const Member& member) const {
    return problem_.has_one_host ? member.rank : member.host;
  }

  // All that the router reads of a far target tile to choose among sources.
  void FindTraits(int tile, std::vector<int>& traits) const {
    const ReplicaGroup group = problem_.target.GroupOf(tile, lane_);
    const bool is_partial = problem_.source.addend_count() > 1;
    traits = {is_partial ? problem_.target.tiles().turn(tile) % problem_.source.largest_group()
                         : 0};
    for (const HostRun& run : group.runs) {
      traits.push_back(run.size());
      for (int at = run.begin; at < run.end; ++at) {
        const Problem::ReplicaIndex& replica = problem_.replica_indices[group[at].index];
        traits.insert(traits.end(), {group[at].addend, is_partial              ? 0
                                                       : problem_.has_one_host ? replica.on_host
                                                                               : replica.overall});
      }
    }
  }

  // Each tile once for each of its homes, sorted by home.
  std::vector<std::pair<int, int>> TilesByHome(const Side& side) const {
    std::vector<std::pair<int, int>> homes;
    for (int tile = 0; tile < side.tiles().size(); ++tile) {
      for (const Member& member : side.GroupOf(tile, lane_).members) {
        const std::pair entry(HomeOf(member), tile);
        if (homes.empty() || homes.back() != entry) homes.push_back(entry);
      }
    }
    if (!std::ranges::is_sorted(homes)) std::ranges::sort(homes);
    return homes;
  }

  // For each tile of `own`, calls visit(it, a tile of `other`, volume, is_near) for each near cell,
  // and for the far cells of each kind together, with one of their tiles.
  template <typename Visit>
  void ForEachSum(const Side& own, const Side& other, const std::vector<int>& kinds, Visit visit) {
    const KindOverlaps overlaps(own.tiles(), other.tiles(), kinds);
    const std::vector<std::pair<int, int>> homes = TilesByHome(other);
    std::vector<std::vector<int>> of_kind(std::ranges::max(kinds) + 1);
    for (int tile = 0; tile < std::ssize(kinds); ++tile) of_kind[kinds[tile]].push_back(tile);
    std::vector<int> near_to(kinds.size(), -1), met;
    std::vector<int64_t> sums(of_kind.size());
    for (int tile = 0; tile < own.tiles().size(); ++tile) {
      const BoxView box = own.tiles().view(tile);
      overlaps.ForEach(box, [&](int kind, int64_t volume) {
        if (sums[kind] == 0) met.push_back(kind);
        sums[kind] += volume;
      });
      for (int last = -1; const Member& member : own.GroupOf(tile, lane_).members) {
        if (std::exchange(last, HomeOf(member)) == HomeOf(member)) continue;
        for (auto at = std::ranges::lower_bound(homes, std::pair(last, 0));
             at != homes.end() && at->first == last; ++at) {
          if (std::exchange(near_to[at->second], tile) == tile) continue;
          const int64_t volume = OverlapVolume(box, other.tiles().view(at->second));
          sums[kinds[at->second]] -= volume;
          if (volume > 0) visit(tile, at->second, volume, true);
        }
      }
      for (const int kind : met) {
        if (sums[kind] == 0) continue;
        const auto is_far = [&](int each) { return near_to[each] != tile; };
        visit(tile, *std::ranges::find_if(of_kind[kind], is_far), std::exchange(sums[kind], 0),
              false);
      }
      met.clear();
    }
  }

  const Problem& problem_;
  const int lane_;
  TrafficCounter& counter_;
  Router router_;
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
  TrafficCounter counter(problem, plan.world_size());
  for (int lane = 0; lane < problem.source.lanes(); ++lane) {
    if (problem.is_dense) {
      DenseLane(problem, lane, counter).Count();
      continue;
    }
    Router router(problem, counter);
    for (int source_tile = 0; source_tile < problem.source.tiles().size(); ++source_tile) {
      problem.target.tiles().ForEachOverlap(problem.source.tiles().view(source_tile),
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
