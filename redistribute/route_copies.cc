// How finished values reach the ranks that want them. Each of those receives each element once, and
// each host at most once, whichever way is taken.

#include <algorithm>
#include <ranges>

#include "dtensor/redistribute/router.h"

namespace dtensor {

void Router::SendDirectly(Range range) {
  const bool every_host = options_.focus == kEveryRank || focus_holder_ >= 0;
  if (!every_host && focus_run_ < 0) return;
  const int first = every_host ? 0 : focus_run_;
  const int last = every_host ? static_cast<int>(wanters_.runs.size()) : focus_run_ + 1;
  auto shared = std::ranges::lower_bound(shared_hosts_, first, {}, &SharedHost::wanter);
  for (int run = first; run < last;) {
    const int next_shared = shared != shared_hosts_.end() ? std::min(shared->wanter, last) : last;
    if (run == next_shared) {
      ShareOnHost(range, holders_.runs[(shared++)->holder], wanters_.runs[run++]);
    } else {
      run = SendToFarHosts(range, AlikeFrom(run, next_shared),
                           run - (shared - shared_hosts_.begin()));
    }
  }
}

void Router::ShareOnHost(Range range, const HostRun& holders, const HostRun& wanters) {
  if (holders.size() == 1) {
    return FanOut(Stage::kFirstCopy, range, SourceOf(holders.begin), wanters.begin, wanters.end);
  }
  const bool focus_sends = focus_holder_ >= holders.begin && focus_holder_ < holders.end;
  const bool only_focus_receives = options_.focus != kEveryRank && !focus_sends;
  if (only_focus_receives &&
      (focus_wanter_ < wanters.begin || focus_wanter_ >= wanters.end || Holds(focus_wanter_))) {
    return;
  }
  if (problem_.keeps_to_rows) {
    if (OfferRowsAtOnce(range, holders, wanters)) return;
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
  const Box line = Box::Whole({LackingIn(wanters), volume_});
  if (only_focus_receives) {
    Slices slices;
    SliceEvenly(range, LackingIn({.begin = wanters.begin, .end = focus_wanter_}) * volume_,
                line.volume(), holders.size(), holders.size(), slices);
    for (const auto& [sender, part] : slices) {
      FanOut(Stage::kFirstCopy, part, SourceOf(holders.begin + sender), focus_wanter_,
             focus_wanter_ + 1);
    }
    return;
  }
  const int last = focus_sends ? focus_holder_ + 1 : holders.end;
  for (int holder = focus_sends ? focus_holder_ : holders.begin; holder < last; ++holder) {
    ForEachBoxOfRange(
        line, EvenPart(line.volume(), holders.size(), holder - holders.begin), [&](const Box& box) {
          FanOut(Stage::kFirstCopy, {box.offsets[1], box.end(1)}, SourceOf(holder),
                 NthLacking(wanters, box.offsets[0]), NthLacking(wanters, box.end(0) - 1) + 1);
        });
  }
}

// Rows may interleave, so that counting them one wanter at a time would be quadratic in the ranks.
bool Router::OfferRowsAtOnce(Range range, const HostRun& holders, const HostRun& wanters) {
  if (options_.focus != kEveryRank || wanters.size() < 4 * holders.size()) return false;
  const auto sender_of = [&](int wanter) { return SeatOf(wanter).on_host % holders.size(); };
  const auto [seated, is_new] =
      seat_counts_.try_emplace({&wanters, holders.size()}, holders.size());
  for (int wanter = wanters.begin; is_new && wanter < wanters.end; ++wanter)
    ++seated->second[sender_of(wanter)];
  absl::InlinedVector<int, 8> copies(seated->second.begin(), seated->second.end());
  absl::InlinedVector<int, 8> skipped;
  for (int both = HoldersBefore(wanters.begin); both < HoldersBefore(wanters.end); ++both) {
    --copies[sender_of(both_[both].wanter)];
    skipped.push_back(wanters_[both_[both].wanter].rank);
  }
  return sink_.CopyOnHost(range, holders_.members.subspan(holders.begin, holders.size()), copies,
                          wanters_.members.subspan(wanters.begin, wanters.size()), skipped);
}

// Serves as many of `hosts` as have the same senders, and returns the first run after those.
int Router::SendToFarHosts(Range range, Runs hosts, int64_t far_ordinal) {
  // Without rows to keep to, the holders share the far hosts' copies as they do one host's.
  const bool is_shared_out = holders_.size() > 1 && !problem_.keeps_to_rows;
  const int64_t line = (std::ssize(wanters_.runs) - std::ssize(shared_hosts_)) * volume_;
  const int64_t start = far_ordinal * volume_;
  if (is_shared_out) {
    const Range own = EvenPart(line, holders_.size(), EvenPartAt(line, holders_.size(), start));
    hosts.last = hosts.first + static_cast<int>(std::clamp<int64_t>((own.end - start) / volume_, 1,
                                                                    hosts.last - hosts.first));
  }
  const HostRun& run = wanters_.runs[hosts.first];
  for (const auto& [index, slice] : EntrySlices(range, run.size())) {
    Slices parts;
    if (is_shared_out) {
      SliceEvenly(slice, start, line, holders_.size(), holders_.size(), parts);
    } else {
      parts.push_back({SeatOf(run.begin + index).overall % holders_.size(), slice});
    }
    for (const auto& [sender, part] : parts) {
      Enter(Stage::kFirstCopy, part, SourceOf(sender), hosts, index);
    }
  }
  return hosts.last;
}

// On each of `hosts`, wanter number `index` fetches the range and hands it to the others there.
void Router::Enter(Stage stage, Range range, const Origin& from, Runs hosts, int index) {
  if (sink_.EnterAlikeHosts(stage, range, from, wanters_, hosts, index)) return;
  for (const HostRun& run : wanters_.runs.subspan(hosts.first, hosts.last - hosts.first)) {
    FanOut(stage, range, from, run.begin + index, run.begin + index + 1);
    FanOut(After(stage), range, TargetOf(run.begin + index), run.begin, run.end);
  }
}

void Router::Spread(Stage stage, Range range, const Origin& origin, Audience audience) {
  const int own_run = wanters_.FindRun(origin.host);
  if (own_run >= 0) {
    FanOut(stage, range, origin, wanters_.runs[own_run].begin, wanters_.runs[own_run].end);
  }
  Runs rest{audience.first, static_cast<int>(wanters_.runs.size())};
  if (!Follows(origin.rank)) {
    if (focus_run_ < 0 || focus_run_ % audience.step != audience.first) return;
    rest = {focus_run_, focus_run_ + 1};
  }
  const absl::Span<const SharedHost> supplied = SuppliedHosts();
  while (rest.first < rest.last) {
    const auto* next = std::ranges::lower_bound(supplied, rest.first, {}, &SharedHost::wanter);
    // The first run from here on that the origin doesn't enter.
    int stop = rest.last;
    for (const int run :
         {own_run, audience.served_run, next != supplied.end() ? next->wanter : -1}) {
      if (run >= rest.first) stop = std::min(stop, run);
    }
    Runs hosts{rest.first, rest.first + 1};
    if (rest.first < stop) {
      if (audience.step == 1) hosts = AlikeFrom(rest.first, stop);
      for (const auto& [index, slice] : EntrySlices(range, wanters_.runs[hosts.first].size()))
        Enter(stage, slice, origin, hosts, index);
    } else if (!is_partial_ && rest.first != own_run) {
      SpreadFromHolders(stage, range, *next);
    }
    rest.first = hosts.last + audience.step - 1;
  }
}

void Router::SpreadFromHolders(Stage stage, Range range, const SharedHost& host) {
  const HostRun& holders = holders_.runs[host.holder];
  const HostRun& run = wanters_.runs[host.wanter];
  if (LackingIn(run) == 0) return;
  for (const auto& [index, slice] : EntrySlices(range, LackingIn(run))) {
    const int entry = NthLacking(run, index);
    FanOut(stage, slice, SourceOf(holders.begin + index % holders.size()), entry, entry + 1);
    FanOut(After(stage), slice, TargetOf(entry), run.begin, run.end);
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
    if (begin < stop) {
      sink_.Copy(stage, range, from, {&wanters_[begin], static_cast<size_t>(stop - begin)});
    }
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

int Router::NthLacking(const HostRun& run, int64_t n) const {
  return *std::ranges::partition_point(std::views::iota(run.begin, run.end), [&](int wanter) {
    return LackingIn({.begin = run.begin, .end = wanter + 1}) <= n;
  });
}

int Router::HoldersBefore(int position) const {
  return is_partial_
             ? 0
             : static_cast<int>(std::ranges::lower_bound(both_, position, {}, &Both::wanter) -
                                both_.begin());
}

}  // namespace dtensor
