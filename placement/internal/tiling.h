#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/types/span.h"
#include "dtensor/placement/internal/pooled_vector.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

// A box whose numbers lie elsewhere, which is quick to make and to pass.
struct BoxView {
  BoxView(const Box& box)
      : offsets(box.offsets.data()), sizes(box.sizes.data()), ndim(box.ndim()) {}
  // The offsets, and then the sizes.
  BoxView(const int64_t* numbers, int dims) : offsets(numbers), sizes(numbers + dims), ndim(dims) {}

  int64_t end(int dim) const { return offsets[dim] + sizes[dim]; }
  int64_t volume() const { return NumElements({sizes, static_cast<size_t>(ndim)}); }

  const int64_t* offsets;
  const int64_t* sizes;
  int ndim;
};

inline int64_t OverlapVolume(BoxView a, BoxView b) {
  int64_t volume = 1;
  for (int dim = 0; dim < a.ndim; ++dim) {
    const int64_t length =
        std::min(a.end(dim), b.end(dim)) - std::max(a.offsets[dim], b.offsets[dim]);
    if (length <= 0) return 0;
    volume *= length;
  }
  return volume;
}

// Boxes that can be searched by overlap, each with its replicas. A layout's tiling covers the
// tensor once, and each tile lies inside one piece of each of its replicas.
class Tiling {
 public:
  // Searches skip a block of this many tiles at a time, so add tiles in roughly row-major order.
  static constexpr int kBlockSize = 64;

  // The runs into which one dim is cut. Run i is held at the offsets from starts[i] to starts[i +
  // 1].
  struct Runs {
    PooledVector<Range> ranges;
    PooledVector<int> starts;
    PooledVector<int> offsets;
  };
  // Every combination of a run of each dim, in row-major order. A tile's replicas are every sum of
  // one of `offsets` and an offset of each of its runs.
  static Tiling Grid(absl::Span<const Runs> dims, absl::Span<const int> offsets);

  // `box` is not empty. Tiles that follow each other along any dim should have consecutive turns.
  void Add(BoxView box, absl::Span<const int> replicas, int turn);

  int size() const { return static_cast<int>(tiles_.size()); }
  BoxView view(int tile) const { return ViewIn(boxes_, tile); }
  Box box(int tile) const;
  // A number for sharing out work in rotation.
  int turn(int tile) const { return tiles_[tile].turn; }
  // Positions in the layout's mesh.
  absl::Span<const int> replicas(int tile) const {
    const uint32_t begin = tile == 0 ? 0 : tiles_[tile - 1].replicas_end;
    return {replicas_.data() + begin, tiles_[tile].replicas_end - begin};
  }

  // Calls visit(first, last) for runs of tiles that together include all that meet `box`.
  template <typename Visit>
  void ForEachBlockNear(BoxView box, Visit visit) const {
    const int blocks = CeilDiv(size(), kBlockSize), groups = CeilDiv(blocks, kBlockSize);
    for (int group = 0; group < groups; ++group) {
      if (groups > 1 && OverlapVolume(ViewIn(group_bounds_, group), box) == 0) continue;
      const int end = std::min(blocks, (group + 1) * kBlockSize);
      for (int block = group * kBlockSize; block < end; ++block) {
        if (OverlapVolume(ViewIn(block_bounds_, block), box) == 0) continue;
        visit(block * kBlockSize, std::min(size(), (block + 1) * kBlockSize));
      }
    }
  }

  // Calls visit(tile, volume of the overlap) for each tile that meets `box`, in order.
  template <typename Visit>
  void ForEachOverlap(BoxView box, Visit visit) const {
    ForEachBlockNear(box, [&](int first, int last) {
      for (int tile = first; tile < last; ++tile) {
        if (const int64_t volume = OverlapVolume(view(tile), box); volume > 0) {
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
    uint32_t replicas_end;
    int turn;
  };

  BoxView ViewIn(const PooledVector<int64_t>& boxes, int index) const {
    return {boxes.data() + size_t{2} * ndim_ * index, ndim_};
  }

  void AddGridReplicas(absl::Span<const Runs> dims, absl::Span<const int> offsets);

  int ndim_ = 0;
  PooledVector<Tile> tiles_;
  PooledVector<int> replicas_;
  // Lists of boxes, as for BoxView. A Box takes several times the memory, and a plan has one a
  // rank.
  PooledVector<int64_t> boxes_;
  PooledVector<int64_t> block_bounds_;
  // Each is around kBlockSize blocks.
  PooledVector<int64_t> group_bounds_;
};

}  // namespace dtensor
