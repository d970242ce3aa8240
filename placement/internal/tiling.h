#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

// Boxes that can be searched by overlap, each with its replicas. A layout's tiling covers the
// tensor once, and each tile lies inside one piece of each of its replicas.
class Tiling {
 public:
  // Searches skip a block of this many tiles at a time, so add tiles in roughly row-major order.
  static constexpr int kBlockSize = 64;

  void Reserve(int64_t tiles) { tiles_.reserve(tiles); }
  // `box` is not empty. Tiles that follow each other along any dim should have consecutive turns.
  void Add(const Box& box, absl::Span<const int> replicas, int turn);

  int size() const { return static_cast<int>(tiles_.size()); }
  const Box& box(int tile) const { return tiles_[tile].box; }
  // A number for sharing out work in rotation.
  int turn(int tile) const { return tiles_[tile].turn; }
  // Positions in the layout's mesh.
  absl::Span<const int> replicas(int tile) const {
    const size_t begin = tile == 0 ? 0 : tiles_[tile - 1].replicas_end;
    return {replicas_.data() + begin, tiles_[tile].replicas_end - begin};
  }

  // Calls visit(first, last) for runs of tiles that together include all that meet `box`.
  template <typename Visit>
  void ForEachBlockNear(const Box& box, Visit visit) const {
    for (int group = 0; group < std::ssize(group_bounds_); ++group) {
      if (group_bounds_.size() > 1 && OverlapVolume(group_bounds_[group], box) == 0) continue;
      const int end = std::min<int>(std::ssize(block_bounds_), (group + 1) * kBlockSize);
      for (int block = group * kBlockSize; block < end; ++block) {
        if (OverlapVolume(block_bounds_[block], box) == 0) continue;
        visit(block * kBlockSize, std::min(size(), (block + 1) * kBlockSize));
      }
    }
  }

  // Calls visit(tile, volume of the overlap) for each tile that meets `box`, in order.
  template <typename Visit>
  void ForEachOverlap(const Box& box, Visit visit) const {
    ForEachBlockNear(box, [&](int first, int last) {
      for (int tile = first; tile < last; ++tile) {
        if (const int64_t volume = OverlapVolume(tiles_[tile].box, box); volume > 0) {
          visit(tile, volume);
        }
      }
    });
  }

  // Two tiles that share an element.
  std::optional<std::pair<int, int>> FindOverlap() const;
  // An index of `within` that is in no tile. The tiles must not overlap.
  std::optional<Dims> FindHole(const Box& within) const;

 private:
  struct Tile {
    Box box;
    size_t replicas_end;
    int turn;
  };

  std::vector<Tile> tiles_;
  std::vector<int> replicas_;
  std::vector<Box> block_bounds_;
  // Each is around kBlockSize blocks.
  std::vector<Box> group_bounds_;
};

}  // namespace dtensor
