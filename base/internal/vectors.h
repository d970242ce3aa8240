#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <type_traits>
#include <vector>

namespace dtensor {

// 0 to count - 1.
inline std::vector<int> Indices(size_t count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

template <typename Predicate>
std::vector<int> IndicesWhere(size_t count, Predicate holds) {
  std::vector<int> indices = Indices(count);
  std::erase_if(indices, std::not_fn(holds));
  return indices;
}

inline std::vector<int> IndicesExcept(size_t count, const std::vector<int>& left_out) {
  return IndicesWhere(count, [&](int index) { return std::ranges::count(left_out, index) == 0; });
}

// What `make` gives for each of the items.
template <typename Items, typename Make>
auto VectorOf(Items&& items, Make make) {
  std::vector<std::decay_t<decltype(std::invoke(make, *items.begin()))>> made;
  made.reserve(items.size());
  for (auto& item : items) made.push_back(std::invoke(make, item));
  return made;
}

}  // namespace dtensor
