#include "dtensor/redistribute/router.h"

#include <algorithm>

namespace dtensor {
namespace {

// How many elements of `tile` come before its overlap with `other`, if the tile is taken one cell
// of a grid at a time. For other tilings it is still a position at which the cell fits.
int64_t PositionIn(const Box& tile, const Box& other) {
  int64_t position = 0;
  int64_t outer = 1;
  int64_t inner = tile.volume();
  for (int dim = 0; dim < tile.ndim(); ++dim) {
    const int64_t begin = std::max(tile.offsets[dim], other.offsets[dim]);
    inner /= tile.sizes[dim];
    position += outer * (begin - tile.offsets[dim]) * inner;
    outer *= std::min(tile.end(dim), other.end(dim)) - begin;
  }
  return position;
}

}  // namespace

Router::Router(const Problem& problem, RouteSink& sink, Options options)
    : problem_(problem),
      sink_(sink),
      options_(options),
      is_partial_(problem.source.addend_count() > 1) {}

void Router::Route(int source_tile, int target_tile, int lane, int64_t volume) {
  source_tile_ = source_tile;
  target_tile_ = target_tile;
  volume_ = volume;
  window_ = {0, volume};
  holders_ = problem_.source.CrewOf(source_tile, lane);
  wanters_ = problem_.target.CrewOf(target_tile, lane);
  if (options_.focus != kEveryRank) {
    focus_holder_ = holders_.Find(problem_.source.KeyOf(options_.focus));
  }
  if (is_partial_) cover_ = problem_.sites.CoverOf(holders_);
  if (problem_.identity_fill) return RouteToAddends();
  RouteTo(wanters_, {0, volume});
}

// One addend of a Partial target gets the value, and the rest keep the identity that they are
// filled with. It is the addend with the most ranks that hold something already.
void Router::RouteToAddends() {
  const Side& target = problem_.target;
  const Crew whole = wanters_;
  FindBoth(whole);
  addends_.clear();
  for (const Both& both : both_) addends_.push_back(whole[both.wanter].addend);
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
    const int turn = problem_.source.tiles().turn(source_tile_) % target.largest_crew();
    return RouteTo(target.AddendOf(whole, is_partial_ ? turn % target.addend_count() : 0),
                   {0, volume_});
  }
  // Equally good addends share the work of reducing. Copies don't change a max or a min, so there
  // every addend that has the value keeps it.
  const bool all_keep =
      most == whole.size() / target.addend_count() &&
      (problem_.identity_fill == Reduction::kMax || problem_.identity_fill == Reduction::kMin);
  for (int i = 0; i < (is_partial_ || all_keep ? best_count : 1); ++i) {
    RouteTo(target.AddendOf(whole, addends_[i]),
            is_partial_ ? EvenPart(volume_, best_count, i) : Range{0, volume_});
  }
}

void Router::RouteTo(const Crew& wanters, Range range) {
  if (range.empty()) return;
  wanters_ = wanters;
  entry_run_size_ = 0;
  FindBoth(wanters_);
  FindSharedHosts();
  if (options_.focus != kEveryRank) {
    focus_wanter_ = wanters_.Find(problem_.target.KeyOf(options_.focus));
    focus_run_ = wanters_.FindRun(problem_.hosts.HostOf(options_.focus));
  }
  if (is_partial_) {
    sink_.Bound(range.size() *
                (problem_.source.addend_count() - 1 + wanters_.size() - (both_.empty() ? 0 : 1)));
    return ReduceAndDeliver(range);
  }
  sink_.Bound(range.size() * (wanters_.size() - std::ssize(both_)));
  for (const Both& both : both_) {
    if (Follows(wanters_[both.wanter].rank)) sink_.Keep(range, wanters_[both.wanter].rank);
  }
  if (std::ssize(both_) == wanters_.size()) return;
  if (problem_.may_relay && AreHoldersHot(range)) return RelayFromHolders(range);
  SendDirectly(range);
}

void Router::FindBoth(const Crew& wanters) {
  both_.clear();
  if (wanters.size() <= holders_.size()) {
    for (int wanter = 0; wanter < wanters.size(); ++wanter) {
      const int holder = holders_.Find(problem_.source.KeyOf(wanters[wanter].rank));
      if (holder >= 0) both_.push_back({holder, wanter});
    }
    return;
  }
  for (int holder = 0; holder < holders_.size(); ++holder) {
    const int wanter = wanters.Find(problem_.target.KeyOf(holders_[holder].rank));
    if (wanter >= 0) both_.push_back({holder, wanter});
  }
  std::ranges::sort(both_, {}, &Both::wanter);
}

void Router::FindSharedHosts() {
  shared_hosts_.clear();
  const bool from_wanters = wanters_.runs.size() <= holders_.runs.size();
  const Crew& fewer = from_wanters ? wanters_ : holders_;
  const Crew& more = from_wanters ? holders_ : wanters_;
  for (int run = 0; run < std::ssize(fewer.runs); ++run) {
    const int other = more.FindRun(fewer.runs[run].host);
    if (other >= 0) {
      shared_hosts_.push_back(from_wanters ? SharedHost{other, run} : SharedHost{run, other});
    }
  }
}

// Shares work on a tile among `takers`, who take equal runs of the tile in turn. So a large cell is
// sliced among all of them, and the small cells of a finely cut tile go whole, to one each.
Router::Slices Router::SliceByPosition(Range range, const Side& side, int tile, int takers,
                                       int most_cycles) const {
  if (takers == 1) return {{0, range}};
  const Side& other_side = &side == &problem_.source ? problem_.target : problem_.source;
  const int other_tile = &side == &problem_.source ? target_tile_ : source_tile_;
  if (problem_.is_dense) {
    return {{other_side.tiles().turn(other_tile) % side.largest_crew() % takers, range}};
  }
  const Box& box = side.tiles().box(tile);
  const int64_t total = box.volume();
  const int64_t cycles = std::min<int64_t>(most_cycles, total / range.size());
  Slices slices;
  SliceEvenly(range, PositionIn(box, other_side.tiles().box(other_tile)), total, takers * cycles,
              takers, slices);
  return slices;
}

// Lays the cell at `start` of a line of `total` elements that is cut into even `parts`, which go to
// the takers in turn.
void Router::SliceEvenly(Range range, int64_t start, int64_t total, int64_t parts, int takers,
                         Slices& slices) {
  slices.clear();
  for (int64_t part = EvenPartAt(total, parts, start + range.begin); !range.empty(); ++part) {
    const int64_t end = std::min(range.end, EvenPart(total, parts, part).end - start);
    slices.push_back({static_cast<int>(part % takers), {range.begin, end}});
    range.begin = end;
  }
}

}  // namespace dtensor
