#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "dtensor/tensor/shape.h"

#pragma GCC visibility push(default)

namespace dtensor {

// The indices i with offsets[d] <= i[d] < offsets[d] + sizes[d] in every dim d.
// A scalar's box has no dims and one element.
struct Box {
  static Box Whole(DimsView shape) {
    return {Dims(shape.size(), 0), Dims(shape.begin(), shape.end())};
  }

  int ndim() const { return static_cast<int>(sizes.size()); }
  int64_t end(int dim) const { return offsets[dim] + sizes[dim]; }
  int64_t volume() const { return NumElements(sizes); }
  bool empty() const { return volume() == 0; }
  bool Contains(const Box& inner) const;
  // Whether this is a valid box of a tensor of that shape. Safe for any values.
  bool FitsIn(DimsView shape) const;
  // The index of its element at row-major `position`.
  Dims IndexAt(int64_t position) const;
  // "[0:3, 2:8]".
  std::string ToString() const;
  friend bool operator==(const Box&, const Box&) = default;

  Dims offsets;
  Dims sizes;
};

// Empty if the boxes don't meet.
Box Intersect(const Box& a, const Box& b);

// A run of positions, with `end` excluded.
struct Range {
  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  friend bool operator==(const Range&, const Range&) = default;

  int64_t begin = 0;
  int64_t end = 0;
};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

// Internal. Part `index` of [0, total) cut into `parts` whose sizes differ by at most one, larger
// first.
inline Range EvenPart(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = total / parts;
  const int64_t larger = total % parts;
  const int64_t begin = index * size + std::min(index, larger);
  return {begin, begin + size + (index < larger ? 1 : 0)};
}

// Internal. Part `index` of [0, total) cut into ceil-sized chunks, as PyTorch does. The last may be
// empty.
inline Range ChunkPart(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = CeilDiv(total, parts);
  const auto start = [&](int64_t i) { return size != 0 && i > total / size ? total : i * size; };
  return {start(index), start(index + 1)};
}

// Internal. Covers the elements of `box` at row-major positions `range` with at most 2 * ndim - 1
// boxes, in order. Elements 2 to 9 of a 3x4 box are [0:1, 2:4], [1:2, 0:4] and [2:3, 0:2].
void ForEachBoxOfRange(const Box& box, Range range, absl::FunctionRef<void(const Box&)> visit);
// The first of those, for a box of `volume`. `part` has as many dims. Returns its volume.
int64_t FirstBoxOfRange(const Box& box, int64_t volume, Range range, Box& part);
// Covers all its elements, with at most `most` of them in a box.
void ForEachBlockOf(const Box& box, int64_t most, absl::FunctionRef<void(const Box&)> visit);

}  // namespace dtensor

#pragma GCC visibility pop
