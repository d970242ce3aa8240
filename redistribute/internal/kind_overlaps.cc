#include "dtensor/redistribute/internal/kind_overlaps.h"

#include <map>

namespace dtensor {

KindOverlaps::KindOverlaps(const Tiling& own, const Tiling& other, const std::vector<int>& kinds) {
  const Box first = own.box(0);
  std::vector<bool> is_cut(first.ndim());
  for (int tile = 1; tile < own.size(); ++tile) {
    for (int dim = 0; dim < first.ndim(); ++dim) {
      if (own.view(tile).offsets[dim] != first.offsets[dim]) is_cut[dim] = true;
    }
  }
  std::map<std::vector<int64_t>, int> numbers;
  std::vector<int64_t> key;
  for (int tile = 0; tile < other.size(); ++tile) {
    Box box = other.box(tile);
    int64_t weight = 1;
    key = {kinds[tile]};
    for (int dim = 0; dim < box.ndim(); ++dim) {
      if (is_cut[dim]) {
        key.insert(key.end(), {box.offsets[dim], box.sizes[dim]});
      } else {
        box.offsets[dim] = 0;
        weight *= std::exchange(box.sizes[dim], 1);
      }
    }
    const auto [number, is_new] = numbers.try_emplace(key, joined_.size());
    if (is_new) joined_.Add(box, {}, kinds[tile]);
    weights_.resize(joined_.size());
    weights_[number->second] += weight;
  }
}

}  // namespace dtensor
