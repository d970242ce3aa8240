#include "dtensor/tensor/shape.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {

absl::Status CheckShape(DimsView shape, DType dtype) {
  if (shape.size() > kMaxDims) {
    return Invalid("a shape has ", shape.size(), " dims; use at most ", kMaxDims);
  }
  int64_t bytes = SizeOf(dtype);
  for (const int64_t size : shape) {
    if (size < 0) {
      return Invalid("shape ", ShapeToString(shape), " has a negative size; use sizes from 0 up");
    }
    // Sizes of 0 count as 1, because the strides of an empty tensor must fit too.
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      return Invalid("shape ", ShapeToString(shape),
                     " overflows a 64-bit count of bytes; use smaller sizes");
    }
  }
  return absl::OkStatus();
}

Dims ContiguousStrides(DimsView shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

absl::StatusOr<int> ResolveDim(int64_t dim, DimsView shape) {
  const int64_t count = std::ssize(shape);
  if (dim >= -count && dim < count) return static_cast<int>(dim < 0 ? dim + count : dim);
  if (count == 0) return Invalid("dim ", dim, " is out of range: a scalar has no dims");
  return Invalid("dim ", dim, " is out of range for shape ", ShapeToString(shape),
                 "; use a dim from ", -count, " to ", count - 1);
}

std::string ShapeToString(DimsView shape) {
  return shape.empty() ? "scalar" : absl::StrJoin(shape, "x");
}

std::string TypeToString(DType dtype, DimsView shape) {
  return absl::StrCat(ToString(dtype), "[", ShapeToString(shape), "]");
}

absl::StatusOr<Shape> ParseShape(std::string_view text) {
  const std::string plain =
      absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"×", "x"}, {"torch.size", ""}});
  std::string_view sizes = absl::StripAsciiWhitespace(plain);
  while (sizes.size() >= 2 && ((sizes.front() == '(' && sizes.back() == ')') ||
                               (sizes.front() == '[' && sizes.back() == ']'))) {
    sizes = absl::StripAsciiWhitespace(sizes.substr(1, sizes.size() - 2));
  }
  Shape shape;
  if (sizes.empty() || sizes == "scalar") return shape;
  absl::ConsumeSuffix(&sizes, ",");  // Python's (8,).
  for (const std::string_view part : absl::StrSplit(sizes, absl::ByAnyChar("x,"))) {
    const absl::StatusOr<int64_t> size = ParseInteger(part, "a size");
    if (!size.ok()) {
      return Invalid("can't read shape ", Quoted(text),
                     " (write it like 8x6): ", size.status().message());
    }
    shape.push_back(*size);
  }
  DT_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

}  // namespace dtensor
