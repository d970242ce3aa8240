#include "dtensor/redistribute/internal/route_sink.h"

namespace dtensor {

void RouteSink::FanOut(const Cell& cell, Stage stage, Range range, const Origin& from, int begin,
                       int end) {
  const auto copy_until = [&](int stop) {
    if (begin < stop)
      Copy(stage, range, from, {&cell.destinations[begin], static_cast<size_t>(stop - begin)});
    begin = stop + 1;
  };
  const int itself = from.destination < end ? from.destination : -1;
  for (size_t next = cell.SuppliedBefore(begin);
       !cell.is_partial && next < cell.both.size() && cell.both[next].destination < end; ++next) {
    if (itself >= begin && itself < cell.both[next].destination) copy_until(itself);
    copy_until(cell.both[next].destination);
  }
  if (itself >= begin) copy_until(itself);
  copy_until(end);
}

void RouteSink::Enter(const Cell& cell, Stage stage, Range range, const Origin& from, Runs hosts,
                      int index) {
  for (const HostRun& run : cell.destinations.runs.subspan(hosts.first, hosts.last - hosts.first)) {
    FanOut(cell, stage, range, from, run.begin + index, run.begin + index + 1);
    FanOut(cell, After(stage), range, cell.TargetAt(run.begin + index), run.begin, run.end);
  }
}

void RouteSink::CopyByRows(const Cell& cell, Range range, const HostRun& sources,
                           const HostRun& destinations) {
  for (int at = destinations.begin; at < destinations.end; ++at) {
    const int source = sources.begin + cell.ReplicaReadBy(at).on_host % sources.size();
    FanOut(cell, Stage::kFirstCopy, range, cell.SourceAt(source), at, at + 1);
  }
}

void RouteSink::CopyInEqualRuns(const Cell& cell, const HostRun& sources,
                                const HostRun& destinations) {
  for (int source = sources.begin; source < sources.end; ++source)
    SendEqualRun(cell, sources, destinations, source);
}

void RouteSink::SendEqualRun(const Cell& cell, const HostRun& sources, const HostRun& destinations,
                             int source) {
  const Box line = Box::Whole({cell.LackingIn(destinations), cell.volume});
  ForEachBoxOfRange(line, EvenPart(line.volume(), sources.size(), source - sources.begin),
                    [&](const Box& box) {
                      FanOut(cell, Stage::kFirstCopy, {box.offsets[1], box.end(1)},
                             cell.SourceAt(source), cell.NthLacking(destinations, box.offsets[0]),
                             cell.NthLacking(destinations, box.end(0) - 1) + 1);
                    });
}

void RouteSink::Reduce(const Cell& cell, Range range, int owner, Place place) {
  ReduceParts(cell, range, owner, place, {0, cell.cover.part_count()});
}

void RouteSink::ReduceInColumn(const Cell& cell, Range range, int column, int owner) {
  const int width = cell.problem.short_route.width;
  others_.clear();
  for (int at = column; at < cell.sources.size(); at += width) {
    const absl::Span<const int> row =
        cell.problem.host_reductions.AddendSet(cell.cover.HostOf(at), 0)
            .subspan(cell.cover.roles[at].slot - column, width);
    others_.push_back({cell.sources[at].rank, cell.sources[at].host, Place::kScratch});
    Combine(Stage::kHostReduce, range, others_.back(), row, {});
  }
  for (int at = column; at < cell.sources.size(); at += width) {
    if (owner != kEveryRow && owner != at) continue;
    Combine(Stage::kReduce, range, {cell.sources[at].rank, cell.sources[at].host, Place::kTarget},
            {}, others_);
  }
}

void RouteSink::PassOn(const Cell& cell, Range range, const Origin& relay) {
  Combine(Stage::kFirstCopy, range, relay, {}, {cell.SourceAt(0)});
  FanOut(cell, Stage::kSecondCopy, range, relay, 0, 1);
}

// The owner reads another part as its leader's result, or else as its addends.
void RouteSink::ReduceParts(const Cell& cell, Range range, int owner, Place place, Range parts) {
  const HostReductions::Cover& cover = cell.cover;
  const auto addend_set_of = [&](int source) {
    return cell.problem.host_reductions.AddendSet(cover.HostOf(source),
                                                  cover.roles[source].addend_set);
  };
  others_.clear();
  const int own_part = cover.HostOf(owner).part;
  const auto own_place = cover.PlaceOf(owner);
  // Every part is then one addend on one host, which saves looking its set up.
  const bool is_one_each = std::ssize(cover.reducers) == cover.part_count();
  for (auto part = static_cast<int>(parts.begin); part < parts.end; ++part) {
    if (part == own_part) continue;
    const int leader =
        is_one_each ? cover.reducers[cover.by_part[part]] : cover.LeaderOf(part, own_place);
    const Member& at = cell.sources[leader];
    if (is_one_each) {
      others_.emplace_back(at.rank, at.host, Place::kSource);
    } else if (const absl::Span<const int> addends = addend_set_of(leader);
               addends.size() > 1 && cell.problem.hosts_reduce_first) {
      Combine(Stage::kHostReduce, range, others_.emplace_back(at.rank, at.host, Place::kScratch),
              addends, {});
    } else {
      for (const int rank : addends) others_.emplace_back(rank, at.host, Place::kSource);
    }
  }
  Combine(Stage::kReduce, range, {cell.sources[owner].rank, cell.sources[owner].host, place},
          addend_set_of(owner), others_);
}

}  // namespace dtensor
