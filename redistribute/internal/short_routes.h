#pragma once

#include <cstdint>
#include <vector>

#include "dtensor/redistribute/internal/routed_hosts.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// How a small collective between hosts saves messages, which take more of its time than its bytes.
struct ShortRoute {
  enum Kind : uint8_t {
    kNone,
    // Each rank of an all-reduce reads every addend.
    kOneStep,
    // The ranks stand in rows of `width`. Each talks first to its row, and then to its column.
    // All collectives keep that order, so that ranks in different ones meet, and notice.
    kGrid
  };

  // The quickest by an estimate of time. `problem` has all else that routing needs.
  static ShortRoute For(const Problem& problem, DType dtype, const PlanOptions& options);
  // Whether For may find one, where the largest local tensor has `bytes`.
  static bool IsPossible(const Pattern& pattern, const RoutedHosts& hosts, int64_t bytes,
                         const PlanOptions& options);

  // Of an all-to-all. Ranks are given by their places in the mesh, and this one is in the row of
  // `source`.
  int RelayAt(int source, int column) const {
    const int own = positions[source];
    return source - offsets[own] + offsets[own - own % width + column];
  }
  int ColumnOf(int place) const { return positions[place] % width; }
  bool has_relays() const { return !positions.empty(); }

  Kind kind = kNone;
  int width = 0;
  // Of an all-to-all: where each place of the mesh stands in its grid, and how far in the mesh each
  // of those positions is from the first.
  std::vector<int> positions = {};
  std::vector<int> offsets = {};
  // The most elements that a rank passes on.
  int64_t relayed_bound = 0;
};

}  // namespace dtensor
