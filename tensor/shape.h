#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/tensor/dtype.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One number per dim: sizes, offsets or strides.
using Dims = absl::InlinedVector<int64_t, 6>;
// A tensor's sizes. A scalar's shape is empty.
using Shape = Dims;
using DimsView = absl::Span<const int64_t>;

inline constexpr int kMaxDims = 32;

// `shape` must have passed CheckShape.
inline int64_t NumElements(DimsView shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

// Refuses negative sizes, more than kMaxDims dims, and a byte count that overflows.
absl::Status CheckShape(DimsView shape, DType dtype = DType::kU8);

// Row-major strides, in elements.
Dims ContiguousStrides(DimsView shape);

// Internal. Whether the elements follow each other in row-major order. `strides` has one entry per
// dim.
inline bool IsContiguous(DimsView shape, const int64_t* strides) {
  int64_t expected = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] != 1 && strides[dim] != expected) return NumElements(shape) == 0;
    expected *= shape[dim];
  }
  return true;
}

// Internal. Turns a dim that may count from the end into one in [0, shape.size()).
absl::StatusOr<int> ResolveDim(int64_t dim, DimsView shape);

// "8x6", or "scalar".
std::string ShapeToString(DimsView shape);
// "f32[8x6]".
std::string TypeToString(DType dtype, DimsView shape);

// Reads "8x6", "8,6", "(8, 6)", "[8, 6]" and "scalar".
absl::StatusOr<Shape> ParseShape(std::string_view text);

}  // namespace dtensor

#pragma GCC visibility pop
