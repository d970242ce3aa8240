#pragma once

#include <array>
#include <string>
#include <vector>

#include "dtensor/placement/bound_layout.h"

namespace dtensor::cli {

// The two dims of a tensor that a picture shows. The others are held at index 0.
class Plane {
 public:
  static constexpr int kNoDim = -1;

  // Picks the dims that `layouts`, which have one shape, cut most finely.
  explicit Plane(const std::vector<const BoundLayout*>& layouts);

  // Rows are axis 0 and columns axis 1. A vector has only columns, and a scalar neither.
  int dim(int axis) const { return dims_[axis]; }
  int64_t length(int axis) const { return dims_[axis] == kNoDim ? 1 : shape_[dims_[axis]]; }
  Range ExtentOf(const Box& box, int axis) const {
    return dims_[axis] == kNoDim ? Range{0, 1}
                                 : Range{box.offsets[dims_[axis]], box.end(dims_[axis])};
  }
  bool Shows(const Box& box) const;
  // "rows: dim 0, columns: dim 2, other dims at index 0".
  std::string Caption() const;

 private:
  Shape shape_;
  std::array<int, 2> dims_ = {kNoDim, kNoDim};
};

// A rectangle of a plane, and the ranks that hold it.
struct Patch {
  // "0-3,6".
  std::string Label() const;

  std::array<Range, 2> extent;
  // Sorted.
  std::vector<int> ranks;
};

// Who holds what of `layout` in `plane`.
std::vector<Patch> PatchesOf(const BoundLayout& layout, const Plane& plane);

// Every index at which a patch starts or ends along one axis, sorted.
std::vector<int64_t> EdgesOf(const std::vector<Patch>& patches, int axis);

}  // namespace dtensor::cli
