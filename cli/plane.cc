#include "dtensor/cli/plane.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"

namespace dtensor::cli {

Plane::Plane(const std::vector<const BoundLayout*>& layouts) : shape_(layouts.front()->shape()) {
  const int ndim = static_cast<int>(shape_.size());
  std::vector<std::set<int64_t>> starts(ndim);
  for (const BoundLayout* layout : layouts) {
    layout->ForEachTile([&](const Box& box, absl::Span<const int> /*ranks*/) {
      for (int dim = 0; dim < ndim; ++dim) starts[dim].insert(box.offsets[dim]);
    });
  }
  std::vector<int> best(ndim);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, std::greater(),
                           [&](int dim) { return std::pair(starts[dim].size(), shape_[dim] > 1); });
  if (ndim == 1) dims_ = {kNoDim, 0};
  if (ndim > 1) dims_ = {std::min(best[0], best[1]), std::max(best[0], best[1])};
}

bool Plane::Shows(const Box& box) const {
  for (int dim = 0; dim < box.ndim(); ++dim) {
    if (dim != dims_[0] && dim != dims_[1] && box.offsets[dim] != 0) return false;
  }
  return true;
}

std::string Plane::Caption() const {
  if (shape_.size() <= 2) return "";
  return absl::StrCat("rows: dim ", dims_[0], ", columns: dim ", dims_[1],
                      ", other dims at index 0");
}

std::string Patch::Label() const {
  std::string label;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppend(&label, first > 0 ? "," : "", ranks[first]);
    if (last > first) absl::StrAppend(&label, last > first + 1 ? "-" : ",", ranks[last]);
  }
  return label;
}

std::vector<Patch> PatchesOf(const BoundLayout& layout, const Plane& plane) {
  std::vector<Patch> patches;
  layout.ForEachTile([&](const Box& box, absl::Span<const int> ranks) {
    if (!plane.Shows(box)) return;
    patches.push_back(
        {{plane.ExtentOf(box, 0), plane.ExtentOf(box, 1)}, {ranks.begin(), ranks.end()}});
    std::ranges::sort(patches.back().ranks);
  });
  return patches;
}

std::vector<int64_t> EdgesOf(const std::vector<Patch>& patches, int axis) {
  std::set<int64_t> edges;
  for (const Patch& patch : patches) {
    edges.insert({patch.extent[axis].begin, patch.extent[axis].end});
  }
  return {edges.begin(), edges.end()};
}

}  // namespace dtensor::cli
