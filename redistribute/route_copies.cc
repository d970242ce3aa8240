// How finished values reach the ranks that want them. Each of those receives each element once, and
// each host at most once, whichever way is taken.

#include <algorithm>
#include <ranges>

#include "dtensor/redistribute/router.h"

namespace dtensor {
namespace {

Stage After(Stage stage) { return static_cast<Stage>(static_cast<int>(stage) + 1); }

}  // namespace

// Whether sending directly would have a holder send more than twice what a wanter receives.
bool Router::IsHot() const {
  const int64_t tile = problem_.target.tiles().box(target_tile_).volume();
  const auto is_too_much = [&](int64_t copies, int64_t senders) {
    return volume_ * copies > 2 * senders * tile;
  };
  int64_t copies = std::ssize(wanters_.runs) - std::ssize(shared_hosts_);
  for (const SharedHost& host : shared_hosts_) {
    const int lacking = LackingIn(wanters_.runs[host.wanter]);
    if (is_too_much(lacking, holders_.runs[host.holder].size())) return true;
    copies += lacking;
  }
  return is_too_much(copies, holders_.size());
}

void Router::SendDirectly(Range range) {
  const bool every_host = options_.focus == kEveryRank || focus_holder_ >= 0;
  if (!every_host && focus_run_ < 0) return;
  const int first = every_host ? 0 : focus_run_;
  const int last = every_host ? static_cast<int>(wanters_.runs.size()) : focus_run_ + 1;
  auto shared = std::ranges::lower_bound(shared_hosts_, first, {}, &SharedHost::wanter);
  for (int run = first; run < last; ++run) {
    if (shared != shared_hosts_.end() && shared->wanter == run) {
      ShareOnHost(range, holders_.runs[shared->holder], wanters_.runs[run]);
      ++shared;
    } else {
      SendToFarHost(range, run, run - (shared - shared_hosts_.begin()));
    }
  }
}

void Router::ShareOnHost(Range range, const HostRun& holders, const HostRun& wanters) {
  if (holders.size() == 1)
    return FanOut(Stage::kFirstCopy, range, SourceOf(holders.begin), wanters.begin, wanters.end);
  const bool focus_sends = focus_holder_ >= holders.begin && focus_holder_ < holders.end;
  const bool only_focus_receives = options_.focus != kEveryRank && !focus_sends;
  if (only_focus_receives && (focus_wanter_ < wanters.begin || focus_wanter_ >= wanters.end))
    return;
  if (problem_.keeps_to_rows) {
    const int last = only_focus_receives ? focus_wanter_ + 1 : wanters.end;
    for (int wanter = only_focus_receives ? focus_wanter_ : wanters.begin; wanter < last;
         ++wanter) {
      FanOut(Stage::kFirstCopy, range,
             SourceOf(holders.begin + SeatOf(wanter).on_host % holders.size()), wanter, wanter + 1);
    }
    return;
  }

  // The copies to be made are laid end to end, and each holder sends an equal run of that line.
  // Three copies over two holders: the first sends one and a half, the second the rest.
  const int held_before = HoldersBefore(wanters.begin);
  const auto ordinal_of = [&](int wanter) {
    return wanter - wanters.begin - (HoldersBefore(wanter) - held_before);
  };
  const auto wanter_of = [&](int64_t ordinal) {
    return *std::ranges::partition_point(
        std::views::iota(wanters.begin, wanters.end),
        [&](int wanter) { return ordinal_of(wanter + 1) <= ordinal; });
  };
  const Box line = Box::Whole({LackingIn(wanters), volume_});
  if (only_focus_receives) {
    Slices slices;
    SliceEvenly(range, ordinal_of(focus_wanter_) * volume_, line.volume(), holders.size(),
                holders.size(), slices);
    for (const auto& [sender, part] : slices)
      FanOut(Stage::kFirstCopy, part, SourceOf(holders.begin + sender), focus_wanter_,
             focus_wanter_ + 1);
    return;
  }
  const int last = focus_sends ? focus_holder_ + 1 : holders.end;
  for (int holder = focus_sends ? focus_holder_ : holders.begin; holder < last; ++holder) {
    ForEachBoxOfRange(line, EvenPart(line.volume(), holders.size(), holder - holders.begin),
                      [&](const Box& box) {
                        FanOut(Stage::kFirstCopy, {box.offsets[1], box.end(1)}, SourceOf(holder),
                               wanter_of(box.offsets[0]), wanter_of(box.end(0) - 1) + 1);
                      });
  }
}

// Each wanter on the host fetches a slice and hands it to the others there.
void Router::SendToFarHost(Range range, int run_index, int64_t far_ordinal) {
  const HostRun& run = wanters_.runs[run_index];
  const int64_t far_hosts = std::ssize(wanters_.runs) - std::ssize(shared_hosts_);
  for (const auto& [index, slice] : EntrySlices(range, run.size())) {
    const int entry = run.begin + index;
    const auto enter = [&](int sender, Range part) {
      FanOut(Stage::kFirstCopy, part, SourceOf(sender), entry, entry + 1);
    };
    if (holders_.size() == 1) {
      enter(0, slice);
    } else if (problem_.keeps_to_rows) {
      enter(SeatOf(entry).overall % holders_.size(), slice);
    } else {
      Slices parts;
      SliceEvenly(slice, far_ordinal * volume_, far_hosts * volume_, holders_.size(),
                  holders_.size(), parts);
      for (const auto& [sender, part] : parts) enter(sender, part);
    }
    FanOut(Stage::kSecondCopy, slice, TargetOf(entry), run.begin, run.end);
  }
}

// Scatter, then all-gather: the holders send the cell once, a share to each wanter.
void Router::Relay(Range range) {
  for (const auto& [owner, share] :
       SliceByPosition(range, problem_.target, target_tile_, wanters_.size(), 1)) {
    Origin origin = TargetOf(owner);
    if (Holds(owner)) {
      origin.place = Place::kSource;
    } else {
      const int near = holders_.FindRun(origin.host);
      const HostRun senders =
          near >= 0 ? holders_.runs[near] : HostRun{.begin = 0, .end = holders_.size()};
      FanOut(Stage::kFirstCopy, share, SourceOf(senders.begin + owner % senders.size()), owner,
             owner + 1);
    }
    Spread(Stage::kSecondCopy, share, origin, {});
  }
}

void Router::Spread(Stage stage, Range range, const Origin& origin, Audience audience) {
  const int own_run = wanters_.FindRun(origin.host);
  const auto serve = [&](int run) {
    if (run != own_run && !std::ranges::binary_search(self_served_runs_, run))
      SpreadToHost(stage, range, origin, wanters_.runs[run]);
  };
  if (own_run >= 0)
    FanOut(stage, range, origin, wanters_.runs[own_run].begin, wanters_.runs[own_run].end);
  if (Follows(origin.rank)) {
    for (int run = audience.first; run < std::ssize(wanters_.runs); run += audience.step)
      serve(run);
  } else if (focus_run_ >= 0 && focus_run_ % audience.step == audience.first) {
    serve(focus_run_);
  }
}

void Router::SpreadToHost(Stage stage, Range range, const Origin& origin, const HostRun& run) {
  const int near = is_partial_ ? -1 : holders_.FindRun(run.host);
  for (const auto& [index, slice] : EntrySlices(range, run.size())) {
    const int entry = run.begin + index;
    Origin passed_on = TargetOf(entry);
    if (near < 0) {
      FanOut(stage, slice, origin, entry, entry + 1);
    } else if (Holds(entry)) {
      passed_on.place = Place::kSource;
    } else {
      FanOut(stage, slice, SourceOf(holders_.runs[near].begin + index % holders_.runs[near].size()),
             entry, entry + 1);
    }
    FanOut(After(stage), slice, passed_on, run.begin, run.end);
  }
}

// Hosts nearly always have equal runs, so the last answer is kept.
const Router::Slices& Router::EntrySlices(Range range, int run_size) {
  if (range != entry_range_ || run_size != entry_run_size_) {
    entry_slices_ = SliceByPosition(range, problem_.target, target_tile_, run_size,
                                    static_cast<int>(wanters_.runs.size()));
    entry_range_ = range;
    entry_run_size_ = run_size;
  }
  return entry_slices_;
}

// Copies to the wanters from `begin` to `end` that lack the value.
void Router::FanOut(Stage stage, Range range, const Origin& from, int begin, int end) {
  range = Clip(range);
  if (range.empty()) return;
  if (!Follows(from.rank)) {
    if (focus_wanter_ < begin || focus_wanter_ >= end) return;
    begin = focus_wanter_;
    end = begin + 1;
  }
  const auto copy_until = [&](int stop) {
    if (begin < stop)
      sink_.Copy(stage, range, from, {&wanters_[begin], static_cast<size_t>(stop - begin)});
    begin = stop + 1;
  };
  const int itself = from.wanter < end ? from.wanter : -1;
  for (size_t next = HoldersBefore(begin);
       !is_partial_ && next < both_.size() && both_[next].wanter < end; ++next) {
    if (itself >= begin && itself < both_[next].wanter) copy_until(itself);
    copy_until(both_[next].wanter);
  }
  if (itself >= begin) copy_until(itself);
  copy_until(end);
}

int Router::HoldersBefore(int position) const {
  return is_partial_
             ? 0
             : static_cast<int>(std::ranges::lower_bound(both_, position, {}, &Both::wanter) -
                                both_.begin());
}

}  // namespace dtensor
