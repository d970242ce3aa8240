#pragma once

#include <vector>

#include "dtensor/placement/internal/tiling.h"

namespace dtensor {

// How much a tile of one tiling overlaps all the tiles of each kind in another.
//
// In a dim that the first doesn't cut, it doesn't matter where a tile of the second lies. So those
// of one kind that differ only there are joined, and an all-to-all takes time in proportion to its
// ranks.
class KindOverlaps {
 public:
  // `kinds` has one for each tile of `other`. Neither tiling is empty.
  KindOverlaps(const Tiling& own, const Tiling& other, const std::vector<int>& kinds);

  // Calls visit(kind, volume), perhaps several times for a kind. `box` is a tile of `own`.
  template <typename Visit>
  void ForEach(BoxView box, Visit visit) const {
    joined_.ForEachOverlap(
        box, [&](int tile, int64_t volume) { visit(joined_.turn(tile), volume * weights_[tile]); });
  }

 private:
  // One element thick in the uncut dims. Their turns are their kinds.
  Tiling joined_;
  // The volume in those dims.
  std::vector<int64_t> weights_;
};

}  // namespace dtensor
