#include <algorithm>

#include "dtensor/redistribute/internal/routes.h"

namespace dtensor {

void CopyRoutes::SendFromSources(Range range) {
  const auto [first, last] = sink_.HostsOfInterest(cell_, RouteSink::kAnySource);
  const std::vector<Cell::InBoth>& all = cell_.shared_hosts;
  auto shared = std::ranges::lower_bound(all, first, {}, &Cell::InBoth::destination);
  for (int run = first; run < last;) {
    const int next_shared = shared != all.end() ? std::min(shared->destination, last) : last;
    if (run == next_shared) {
      ShareOnHost(range, *shared++);
      ++run;
    } else {
      run = SendToFarHosts(range, AlikeFrom(run, next_shared), run - (shared - all.begin()));
    }
  }
}

void CopyRoutes::ShareOnHost(Range range, const Cell::InBoth& host) {
  const HostRun& sources = cell_.sources.runs[host.source];
  const HostRun& run = cell_.destinations.runs[host.destination];
  if (sources.size() == 1) {
    sink_.FanOut(cell_, Stage::kFirstCopy, range, cell_.SourceAt(sources.begin), run.begin,
                 run.end);
  } else if (cell_.problem.keeps_to_rows) {
    sink_.CopyByRows(cell_, range, sources, run);
  } else {
    sink_.CopyInEqualRuns(cell_, sources, run);
  }
}

// Serves as many of `hosts` as have the same senders, and returns the first run after those.
int CopyRoutes::SendToFarHosts(Range range, Runs hosts, int64_t far_ordinal) {
  // Without rows to keep to, the sources share the far hosts' copies as they do one host's.
  const int sources = cell_.sources.size();
  const bool is_shared_out = sources > 1 && !cell_.problem.keeps_to_rows;
  const int64_t line = (cell_.host_count() - std::ssize(cell_.shared_hosts)) * cell_.volume;
  const int64_t start = far_ordinal * cell_.volume;
  if (is_shared_out) {
    const Range own = EvenPart(line, sources, EvenPartAt(line, sources, start));
    hosts.last = hosts.first + static_cast<int>(std::clamp<int64_t>(
                                   (own.end - start) / cell_.volume, 1, hosts.last - hosts.first));
  }
  const HostRun& run = cell_.destinations.runs[hosts.first];
  for (const auto& [index, slice] : EntrySlices(range, run.size())) {
    if (!is_shared_out) {
      const int sender = sources > 1 ? cell_.ReplicaReadBy(run.begin + index).overall % sources : 0;
      sink_.Enter(cell_, Stage::kFirstCopy, slice, cell_.SourceAt(sender), hosts, index);
      continue;
    }
    for (const auto& [sender, part] : SliceEvenly(slice, start, line, sources, sources))
      sink_.Enter(cell_, Stage::kFirstCopy, part, cell_.SourceAt(sender), hosts, index);
  }
  return hosts.last;
}

void CopyRoutes::Spread(Stage stage, Range range, const Origin& origin, FarHosts far) {
  const absl::Span<const HostRun> runs = cell_.destinations.runs;
  if (cell_.destinations.size() == 1) return sink_.FanOut(cell_, stage, range, origin, 0, 1);
  const int own_run = cell_.destinations.FindRun(origin.host);
  if (own_run >= 0)
    sink_.FanOut(cell_, stage, range, origin, runs[own_run].begin, runs[own_run].end);
  Runs rest = sink_.HostsOfInterest(cell_, origin.rank);
  if (far.step > 1) rest.first += (far.first + far.step - rest.first % far.step) % far.step;
  const absl::Span<const Cell::InBoth> supplied = cell_.SuppliedHosts();
  while (rest.first < rest.last) {
    const auto* next =
        std::ranges::lower_bound(supplied, rest.first, {}, &Cell::InBoth::destination);
    // The first run from here on that the origin doesn't enter.
    int stop = rest.last;
    for (const int run :
         {own_run, far.served_run, next != supplied.end() ? next->destination : -1}) {
      if (run >= rest.first) stop = std::min(stop, run);
    }
    Runs hosts{rest.first, rest.first + 1};
    if (rest.first < stop) {
      if (far.step == 1) hosts = AlikeFrom(rest.first, stop);
      for (const auto& [index, slice] : EntrySlices(range, runs[hosts.first].size()))
        sink_.Enter(cell_, stage, slice, origin, hosts, index);
    } else if (!cell_.is_partial && rest.first != own_run) {
      SpreadFromSources(stage, range, *next);
    }
    rest.first = hosts.last + far.step - 1;
  }
}

void CopyRoutes::SpreadFromSources(Stage stage, Range range, const Cell::InBoth& host) {
  const HostRun& sources = cell_.sources.runs[host.source];
  const HostRun& run = cell_.destinations.runs[host.destination];
  if (cell_.LackingIn(run) == 0) return;
  for (const auto& [index, slice] : EntrySlices(range, cell_.LackingIn(run))) {
    const int entry = cell_.NthLacking(run, index);
    sink_.FanOut(cell_, stage, slice, cell_.SourceAt(sources.begin + index % sources.size()), entry,
                 entry + 1);
    sink_.FanOut(cell_, After(stage), slice, cell_.TargetAt(entry), run.begin, run.end);
  }
}

Runs CopyRoutes::AlikeFrom(int run, int limit) const {
  const Problem& problem = cell_.problem;
  const auto index = &cell_.destinations.runs[run] - problem.target.runs().data();
  return {run, std::min(limit, run + problem.alike_runs[index])};
}

// Which of a host's destinations brings in which part of `range`.
const Slices& CopyRoutes::EntrySlices(Range range, int run_size) {
  if (range != entry_range_ || run_size != entry_run_size_) {
    entry_slices_ =
        cell_.SliceByPosition(range, cell_.problem.target, run_size, cell_.host_count());
    entry_range_ = range;
    entry_run_size_ = run_size;
  }
  return entry_slices_;
}

}  // namespace dtensor
