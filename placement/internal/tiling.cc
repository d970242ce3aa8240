#include "dtensor/placement/internal/tiling.h"

namespace dtensor {
namespace {

void Append(BoxView box, std::vector<int64_t>& boxes) {
  for (int dim = 0; dim < box.ndim; ++dim) boxes.push_back(box.offsets[dim]);
  for (int dim = 0; dim < box.ndim; ++dim) boxes.push_back(box.sizes[dim]);
}

void EncloseInLast(BoxView box, std::vector<int64_t>& boxes) {
  int64_t *const sizes = boxes.data() + boxes.size() - box.ndim, *const offsets = sizes - box.ndim;
  for (int dim = 0; dim < box.ndim; ++dim) {
    const int64_t end = std::max(offsets[dim] + sizes[dim], box.end(dim));
    offsets[dim] = std::min(offsets[dim], box.offsets[dim]);
    sizes[dim] = end - offsets[dim];
  }
}

}  // namespace

void Tiling::Reserve(int64_t tiles, int ndim, int64_t replicas) {
  tiles_.reserve(tiles);
  boxes_.reserve(2 * tiles * ndim);
  replicas_.reserve(replicas);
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
