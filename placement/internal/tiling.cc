#include "dtensor/placement/internal/tiling.h"

namespace dtensor {
namespace {

void Enclose(const Box& box, Box& bounds) {
  for (int dim = 0; dim < box.ndim(); ++dim) {
    const int64_t end = std::max(bounds.end(dim), box.end(dim));
    bounds.offsets[dim] = std::min(bounds.offsets[dim], box.offsets[dim]);
    bounds.sizes[dim] = end - bounds.offsets[dim];
  }
}

}  // namespace

void Tiling::Add(const Box& box, absl::Span<const int> replicas, int turn) {
  if (size() % kBlockSize == 0) block_bounds_.push_back(box);
  if (size() % (kBlockSize * kBlockSize) == 0) group_bounds_.push_back(box);
  Enclose(box, block_bounds_.back());
  Enclose(box, group_bounds_.back());
  replicas_.insert(replicas_.end(), replicas.begin(), replicas.end());
  tiles_.emplace_back(box, replicas_.size(), turn);
}

std::optional<std::pair<int, int>> Tiling::FindOverlap() const {
  std::optional<std::pair<int, int>> overlap;
  for (int tile = 0; tile < size() && !overlap; ++tile) {
    ForEachOverlap(box(tile), [&](int other, int64_t /*volume*/) {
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
