#include "dtensor/placement/internal/tiling.h"

namespace dtensor {
namespace {

void Append(BoxView box, PooledVector<int64_t>& boxes) {
  for (int dim = 0; dim < box.ndim; ++dim) boxes.push_back(box.offsets[dim]);
  for (int dim = 0; dim < box.ndim; ++dim) boxes.push_back(box.sizes[dim]);
}

void EncloseInLast(BoxView box, PooledVector<int64_t>& boxes) {
  int64_t *const sizes = boxes.data() + boxes.size() - box.ndim, *const offsets = sizes - box.ndim;
  for (int dim = 0; dim < box.ndim; ++dim) {
    const int64_t end = std::max(offsets[dim] + sizes[dim], box.end(dim));
    offsets[dim] = std::min(offsets[dim], box.offsets[dim]);
    sizes[dim] = end - offsets[dim];
  }
}

// Calls visit(tile, its run) for a dim of `runs`, each of which lasts for `inner` tiles.
template <typename Visit>
void ForEachInGrid(int64_t tiles, int64_t runs, int64_t inner, Visit visit) {
  for (int64_t tile = 0, run = 0, left = inner; tile < tiles; ++tile) {
    visit(tile, static_cast<int>(run));
    if (--left > 0) continue;
    left = inner;
    run = run + 1 < runs ? run + 1 : 0;
  }
}

PooledVector<int64_t> BoundsOfBlocks(const PooledVector<int64_t>& boxes, int ndim) {
  const int64_t pitch = 2 * ndim, block = Tiling::kBlockSize * pitch, all = std::ssize(boxes);
  PooledVector<int64_t> bounds(ndim == 0 ? 0 : CeilDiv(all, block) * pitch);
  for (int64_t first = 0, to = 0; first < all; first += block, to += pitch) {
    for (int dim = 0; dim < ndim; ++dim) {
      int64_t begin = INT64_MAX, end = 0;
      for (int64_t at = first + dim; at < std::min(first + block, all); at += pitch) {
        begin = std::min(begin, boxes[at]);
        end = std::max(end, boxes[at] + boxes[at + ndim]);
      }
      bounds[to + dim] = begin;
      bounds[to + ndim + dim] = end - begin;
    }
  }
  return bounds;
}

}  // namespace

Tiling Tiling::Grid(absl::Span<const Runs> dims, absl::Span<const int> offsets) {
  Tiling grid;
  const int ndim = grid.ndim_ = static_cast<int>(dims.size());
  int64_t count = 1;
  for (const Runs& runs : dims) count *= std::ssize(runs.ranges);
  grid.tiles_.resize(count);
  grid.boxes_.resize(2 * ndim * count);
  // A dim at a time, in loops that carry nothing from one tile to the next.
  int64_t inner = count;
  for (int dim = 0; dim < ndim; ++dim) {
    inner /= std::ssize(dims[dim].ranges);
    ForEachInGrid(count, std::ssize(dims[dim].ranges), inner, [&](int64_t tile, int run) {
      grid.boxes_[2 * ndim * tile + dim] = dims[dim].ranges[run].begin;
      grid.boxes_[2 * ndim * tile + ndim + dim] = dims[dim].ranges[run].size();
      grid.tiles_[tile].turn += run;
    });
  }
  grid.block_bounds_ = BoundsOfBlocks(grid.boxes_, ndim);
  grid.group_bounds_ = BoundsOfBlocks(grid.block_bounds_, ndim);
  grid.AddGridReplicas(dims, offsets);
  return grid;
}

void Tiling::AddGridReplicas(absl::Span<const Runs> dims, absl::Span<const int> offsets) {
  const auto is_held_once = [](const Runs& runs) {
    return runs.offsets.size() == runs.ranges.size();
  };
  const int64_t count = size(), each = std::ssize(offsets);
  if (std::ranges::all_of(dims, is_held_once)) {
    PooledVector<int> sums(count);
    int64_t inner = count;
    for (const Runs& runs : dims) {
      inner /= std::ssize(runs.ranges);
      ForEachInGrid(count, std::ssize(runs.ranges), inner,
                    [&](int64_t tile, int run) { sums[tile] += runs.offsets[run]; });
    }
    replicas_.resize(count * each);
    for (int64_t tile = 0; tile < count; ++tile) {
      for (int64_t i = 0; i < each; ++i) replicas_[tile * each + i] = sums[tile] + offsets[i];
      tiles_[tile].replicas_end = (tile + 1) * each;
    }
    return;
  }
  for (int64_t tile = 0; tile < count; ++tile) {
    const size_t first = replicas_.size();
    replicas_.insert(replicas_.end(), offsets.begin(), offsets.end());
    int64_t inner = count;
    for (const Runs& runs : dims) {
      inner /= std::ssize(runs.ranges);
      const size_t run = tile / inner % runs.ranges.size(), end = replicas_.size();
      for (int repeat = runs.starts[run] + 1; repeat < runs.starts[run + 1]; ++repeat) {
        for (size_t i = first; i < end; ++i)
          replicas_.push_back(replicas_[i] + runs.offsets[repeat]);
      }
      for (size_t i = first; i < end; ++i) replicas_[i] += runs.offsets[runs.starts[run]];
    }
    tiles_[tile].replicas_end = replicas_.size();
  }
}

void Tiling::Add(BoxView box, absl::Span<const int> replicas, int turn) {
  ndim_ = box.ndim;
  if (size() % kBlockSize == 0) Append(box, block_bounds_);
  if (size() % (kBlockSize * kBlockSize) == 0) Append(box, group_bounds_);
  EncloseInLast(box, block_bounds_);
  EncloseInLast(box, group_bounds_);
  Append(box, boxes_);
  for (const int replica : replicas) replicas_.push_back(replica);
  tiles_.emplace_back(replicas_.size(), turn);
}

Box Tiling::box(int tile) const {
  const BoxView own = view(tile);
  return {Dims(own.offsets, own.offsets + ndim_), Dims(own.sizes, own.sizes + ndim_)};
}

std::optional<std::pair<int, int>> Tiling::FindOverlap() const {
  std::optional<std::pair<int, int>> overlap;
  for (int tile = 0; tile < size() && !overlap; ++tile) {
    ForEachOverlap(view(tile), [&](int other, int64_t /*volume*/) {
      if (other != tile && !overlap) overlap = {tile, other};
    });
  }
  return overlap;
}

std::optional<Dims> Tiling::FindHole(const Box& within) const {
  const auto has_hole = [&](const Box& region) {
    int64_t covered = 0;
    ForEachOverlap(region, [&](int /*tile*/, int64_t volume) { covered += volume; });
    return covered < region.volume();
  };
  if (!has_hole(within)) return std::nullopt;
  // Halves the region until one element is left, keeping the first half that has a hole.
  Box region = within;
  for (int dim = 0; dim < region.ndim(); ++dim) {
    while (region.sizes[dim] > 1) {
      const int64_t size = region.sizes[dim];
      region.sizes[dim] = size / 2;
      if (has_hole(region)) continue;
      region.offsets[dim] += size / 2;
      region.sizes[dim] = size - size / 2;
    }
  }
  return region.offsets;
}

}  // namespace dtensor
