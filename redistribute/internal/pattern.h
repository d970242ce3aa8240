#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dtensor/placement/bound_layout.h"

namespace dtensor {

// What happens to each mesh axis, when both layouts are placements on one mesh. It tells the
// native collectives from other moves without looking at any rank. Axes of size 1 don't count.
struct Pattern {
  static Pattern Of(const BoundLayout& from, const BoundLayout& to);

  int64_t SizeOf(const std::vector<int>& axes) const;
  // The axes over which the target replicates, in mesh order.
  std::vector<int> ReplicatedAxes() const;

  // The two layouts on their shared mesh. Without one, nothing below is set.
  std::optional<MeshSpec> from;
  std::optional<MeshSpec> to;

  std::vector<int> kept_partial;   // P to the same P. Each addend moves on its own.
  std::vector<int> kept_replicas;  // R to R.
  std::vector<int> changed;        // Every axis that isn't kept as it is.
  std::vector<int> gathered;       // S to R.
  std::vector<int> sliced;         // R to S.
  std::vector<int> scattered;      // P to S.
  std::vector<int> all_reduced;    // P to R.

  // Ranks that repeat a unit are replicas of it, which no native collective knows.
  bool source_repeats = false;
  // Every changed axis is in one of the last four lists, no dim is both joined and cut, and nothing
  // repeats.
  bool is_regular = false;
  // Every changed axis goes from S to S, no dim is both joined and cut, and nothing repeats.
  bool is_all_to_all = false;
  // Every rank keeps its local tensor as it is.
  bool is_identity = false;
};

}  // namespace dtensor
