#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "dtensor/redistribute/problem.h"
#include "dtensor/redistribute/transfer.h"

namespace dtensor {

// A value on a rank.
struct Origin {
  int rank;
  int host;
  Place place;
  // Its position among the cell's wanters, if `place` is its target.
  int wanter = -1;
};

// The index of the EvenPart that has `position` in it.
inline int64_t EvenPartAt(int64_t total, int64_t parts, int64_t position) {
  const int64_t size = total / parts;
  const int64_t larger = total % parts;
  return position < larger * (size + 1) ? position / (size + 1) : (position - larger) / size;
}

// Some of a crew's runs, with `last` excluded.
struct Runs {
  int first;
  int last;
};

// Receives the route of a cell. Ranges are row-major positions in the cell, and are not empty.
class RouteSink {
 public:
  virtual ~RouteSink() = default;

  // `rank` copies from its own source to its own target.
  virtual void Keep(Range range, int rank) = 0;
  // The ranks `to`, which share a host, copy into their targets.
  virtual void Copy(Stage stage, Range range, const Origin& from, absl::Span<const Member> to) = 0;
  // `at` combines the sources of `team`, on its own host, and then the values of `others`.
  virtual void Reduce(Stage stage, Range range, const Origin& at, absl::Span<const int> team,
                      absl::Span<const Origin> others) = 0;
  // Offers a shortcut for many copies: on each of `hosts`, which have equally many wanters, the one
  // at `index` copies from `from`, and in the next stage the others copy from it. If this returns
  // false, the copies are reported one by one.
  virtual bool EnterAlikeHosts(Stage /*stage*/, Range /*range*/, const Origin& /*from*/,
                               const Crew& /*wanters*/, Runs /*hosts*/, int /*index*/) {
    return false;
  }
  // Another shortcut, for the first copy on one host: each of `holders` sends its number of
  // `copies`, and each of `wanters` receives one unless it is among `skipped`.
  virtual bool CopyOnHost(Range /*range*/, absl::Span<const Member> /*holders*/,
                          absl::Span<const int> /*copies*/, absl::Span<const Member> /*wanters*/,
                          absl::Span<const int> /*skipped*/) {
    return false;
  }
  // A third, for a reduction over many hosts: `owner` reads every part but its own, from the part's
  // leader or from the leader's team. If this returns true, Reduce is told only of the owner's own
  // team.
  virtual bool ReduceOtherParts(Range /*range*/, const Crew& /*holders*/, int /*owner*/) {
    return false;
  }
  // No plan receives fewer elements than this for the cell.
  virtual void Bound(int64_t /*elements*/) {}
};

// Decides how each cell travels; docs/architecture.md gives the rules. The same code lists a whole
// plan, counts its traffic, and derives one rank's share, and the tests hold the three together.
class Router {
 public:
  static constexpr int kEveryRank = -1;

  struct Options {
    // Reports only what involves this rank, and skips the rest without visiting it.
    int focus = kEveryRank;
    // Reports only this round's part of every reduction, and of its way onward.
    int64_t round = 0;
    int64_t rounds = 1;
  };

  Router(const Problem& problem, RouteSink& sink, Options options);

  // In a dense problem the route depends on the cell's `volume`, but not on where the cell lies.
  void Route(int source_tile, int target_tile, int lane, int64_t volume);

 private:
  // A rank that both holds and wants, by its positions in the two crews.
  struct Both {
    int holder;
    int wanter;
  };
  // A host that has holders and wanters, by its runs in the two crews.
  using SharedHost = Both;

  struct Slice {
    int index;
    Range range;
  };
  using Slices = absl::InlinedVector<Slice, 9>;

  // The wanters' hosts that a value is delivered to: its own, and every `step`-th from `first` that
  // doesn't reduce for itself.
  struct Audience {
    int first = 0;
    int step = 1;
    // A host that is taken care of otherwise.
    int served_run = -1;
  };

  // router.cc: crews and slices.
  void RouteToAddends();
  void RouteTo(const Crew& wanters, Range range);
  void FindBoth(const Crew& wanters);
  void FindSharedHosts();
  Slices SliceByPosition(Range range, const Side& side, int tile, int takers,
                         int most_cycles) const;
  static void SliceEvenly(Range range, int64_t start, int64_t total, int64_t parts, int takers,
                          Slices& slices);

  // route_copies.cc: finished values.
  void SendDirectly(Range range);
  void ShareOnHost(Range range, const HostRun& holders, const HostRun& wanters);
  bool OfferRowsAtOnce(Range range, const HostRun& holders, const HostRun& wanters);
  int SendToFarHosts(Range range, Runs hosts, int64_t far_ordinal);
  void Enter(Stage stage, Range range, const Origin& from, Runs hosts, int index);
  void Spread(Stage stage, Range range, const Origin& origin, Audience audience);
  void SpreadFromHolders(Stage stage, Range range, const SharedHost& host);
  Runs AlikeFrom(int run, int limit) const {
    return {
        run,
        std::min(limit,
                 run + problem_.alike_runs[&wanters_.runs[run] - problem_.target.runs().data()])};
  }
  const Slices& EntrySlices(Range range, int run_size);
  void FanOut(Stage stage, Range range, const Origin& from, int begin, int end);
  // How many of the wanters before `position` hold the finished value already.
  int HoldersBefore(int position) const;
  bool Holds(int position) const { return HoldersBefore(position + 1) != HoldersBefore(position); }
  int LackingIn(const HostRun& run) const {
    return run.size() - HoldersBefore(run.end) + HoldersBefore(run.begin);
  }
  // The position of the n-th wanter of `run` that lacks it.
  int NthLacking(const HostRun& run, int64_t n) const;
  Origin SourceOf(int holder) const {
    return {holders_[holder].rank, holders_[holder].host, Place::kSource};
  }
  Origin TargetOf(int wanter) const {
    return {wanters_[wanter].rank, wanters_[wanter].host, Place::kTarget, wanter};
  }
  const Problem::Seat& SeatOf(int wanter) const {
    return problem_.seats[Side::IndexOf(wanters_[wanter].key)];
  }

  // The wanters' hosts that need nothing from outside: they have a holder, or reduce for
  // themselves.
  absl::Span<const SharedHost> SuppliedHosts() const {
    return is_partial_ && cover_.part_count() > 1 ? absl::Span<const SharedHost>() : shared_hosts_;
  }

  // route_relays.cc: few feeding many.
  bool IsTooMuch(Range range, int64_t copies, int64_t senders) const;
  bool AreHoldersHot(Range range) const;
  bool AreOwnersHot(Range range, int owners, const Member& first, Audience audience) const;
  bool NeedsTree() const;
  void RelayFromHolders(Range range);
  void RelayFromOwner(Range range, const Origin& owner, Audience audience);
  void RelayOnHost(Range range, const Origin& owner, const HostRun& run);
  Stage Descend(Stage stage, Range range, const Origin& from, const HostRun& run);
  void DescendFarHosts(Range range, const Origin& from, Audience audience);
  bool IsFar(int run, Audience audience) const;

  // route_reductions.cc: addends.
  void ReduceAndDeliver(Range range);
  const Sites::Site* SiteOn(const SharedHost& host) const;
  void ReduceOnEachHost(Range range);
  void OpenWindow(Range share, int salt);
  void ReduceAmong(Range range, absl::Span<const int> owners, bool owners_want, int most_cycles,
                   Audience audience);
  void ReduceAt(Range range, int owner, Place place);
  void CollectPart(Range range, int part, int owner);
  void Combine(Stage stage, Range range, const Origin& at, const Sites::Site& site, int team,
               absl::Span<const Origin> others);

  Range Clip(Range range) const {
    return {std::max(range.begin, window_.begin), std::min(range.end, window_.end)};
  }
  bool Follows(int rank) const { return options_.focus == kEveryRank || options_.focus == rank; }

  const Problem& problem_;
  RouteSink& sink_;
  const Options options_;
  const bool is_partial_;

  // The cell being routed.
  int source_tile_ = 0;
  int target_tile_ = 0;
  int64_t volume_ = 0;
  Crew holders_;
  Crew wanters_;
  std::vector<Both> both_;  // In the wanters' order, as is the next.
  std::vector<SharedHost> shared_hosts_;
  Sites::Cover cover_;
  Range window_;
  // The focus's positions in the crews, and its host's in the wanters' runs; -1 where it has none.
  int focus_holder_ = -1;
  int focus_wanter_ = -1;
  int focus_run_ = -1;

  // Reused, so that routing a cell allocates nothing.
  std::vector<int> owners_;
  std::vector<int> addends_;
  std::vector<Origin> leaders_;
  Slices entry_slices_;
  Range entry_range_;
  int entry_run_size_ = 0;
  // For a run of wanters and a number of holders: how many wanters sit with each holder.
  std::map<std::pair<const HostRun*, int>, std::vector<int>> seat_counts_;
};

}  // namespace dtensor
