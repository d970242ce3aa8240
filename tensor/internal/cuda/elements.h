#pragma once

#include <cstdint>
#include <type_traits>

#include "dtensor/tensor/internal/widened_float.h"

// The arithmetic of reductions on a GPU. It gives the bits that the CPU's kernels give.
namespace dtensor::cuda {

using namespace formats;

// In the order of DType and of Reduction, whose headers are too heavy for nvcc.
enum class Element : uint8_t { kF64, kF32, kF16, kBF16, kE4M3, kE5M2, kI64, kI32, kI16, kI8, kU8 };
enum class Combination : uint8_t { kSum, kAvg, kMax, kMin, kProd };

// Integers wrap, and max and min propagate NaN.
template <typename T>
DT_HOST_DEVICE T Combine(Combination combination, T a, T b) {
  using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Wrapping = std::conditional_t<std::is_integral_v<T>, Unsigned, T>;
  const auto left = static_cast<Wrapping>(a);   // NOLINT(bugprone-signed-char-misuse)
  const auto right = static_cast<Wrapping>(b);  // NOLINT(bugprone-signed-char-misuse)
  if (combination <= Combination::kAvg) return static_cast<T>(left + right);
  if (combination == Combination::kProd) return static_cast<T>(left * right);
  const bool is_nan = b != b;  // NOLINT(misc-redundant-expression)
  return is_nan || (combination == Combination::kMax ? b > a : b < a) ? b : a;
}

}  // namespace dtensor::cuda
