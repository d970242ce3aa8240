#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "dtensor/redistribute/internal/problem.h"
#include "dtensor/redistribute/transfer.h"

namespace dtensor {

// A value on a rank.
struct Origin {
  int rank;
  int host;
  Place place;
  // Its position among the cell's destinations, if `place` is its target.
  int destination = -1;
};

// Some of a group's runs, with `last` excluded.
struct Runs {
  int first;
  int last;
};

// The part of a range that goes to one of several takers.
struct Slice {
  int index;
  Range range;
};
using Slices = absl::InlinedVector<Slice, 9>;

inline Slices OneSlice(int index, Range range) {
  Slices one;
  one.emplace_back(index, range);
  return one;
}

// The index of the EvenPart that has `position` in it.
inline int64_t EvenPartAt(int64_t total, int64_t parts, int64_t position) {
  const int64_t size = total / parts;
  const int64_t larger = total % parts;
  return position < larger * (size + 1) ? position / (size + 1) : (position - larger) / size;
}

// Lays a cell at `start` of a line of `total` elements that is cut into even `parts`, which go to
// the takers in turn.
Slices SliceEvenly(Range range, int64_t start, int64_t total, int64_t parts, int takers);

// The overlap of a source tile and a target tile, with the ranks that have it and need it. Ranges
// are row-major positions in it. One object is reused, so that routing allocates nothing.
struct Cell {
  // Positions in the two groups: of a rank that is in both, or of a host's runs.
  struct InBoth {
    int source;
    int destination;
  };

  explicit Cell(const Problem& of) : problem(of), is_partial(of.source.addend_count() > 1) {}

  // They take a group's id, and come in this order.
  void SetSources(int id);
  void SetDestinations(int id);

  // How many of the destinations before `position` have the finished value already.
  int SuppliedBefore(int position) const {
    return is_partial ? 0
                      : static_cast<int>(
                            std::ranges::lower_bound(both, position, {}, &InBoth::destination) -
                            both.begin());
  }
  bool IsSupplied(int position) const {
    return SuppliedBefore(position + 1) != SuppliedBefore(position);
  }
  int LackingIn(const HostRun& run) const {
    return run.size() - SuppliedBefore(run.end) + SuppliedBefore(run.begin);
  }
  // The position of the n-th destination of `run` that lacks it.
  int NthLacking(const HostRun& run, int64_t n) const;
  // The destinations' hosts that need nothing from outside: they have a source, or reduce for
  // themselves.
  absl::Span<const InBoth> SuppliedHosts() const {
    return is_partial && cover.part_count() > 1 ? absl::Span<const InBoth>() : shared_hosts;
  }
  int host_count() const { return static_cast<int>(destinations.runs.size()); }

  Origin SourceAt(int position) const {
    return {sources[position].rank, sources[position].host, Place::kSource};
  }
  Origin TargetAt(int position) const {
    return {destinations[position].rank, destinations[position].host, Place::kTarget, position};
  }
  const Problem::ReplicaIndex& ReplicaReadBy(int destination) const {
    return problem.replica_indices[destinations[destination].index];
  }
  // Null unless a whole part of the addends is there.
  const HostReductions::ReducingHost* ReductionOn(const InBoth& host) const;

  // Shares work on this cell's tile of `side` among `takers`, who take equal runs of the tile in
  // turn. So a large cell is sliced among all of them, and the small cells of a finely cut tile go
  // whole, to one each.
  Slices SliceByPosition(Range range, const Side& side, int takers, int most_cycles) const;

  const Problem& problem;
  const bool is_partial;
  int source_tile = 0;
  int target_tile = 0;
  int64_t volume = 0;
  ReplicaGroup sources;
  // Of a Partial source.
  HostReductions::Cover cover;
  ReplicaGroup destinations;
  // In the destinations' order, as is the next.
  std::vector<InBoth> both;
  // The hosts that have destinations, and have the value or can reduce a part of it.
  std::vector<InBoth> shared_hosts;
};

}  // namespace dtensor
