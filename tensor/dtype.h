#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// kE4M3 is the "fn" variant: it has no infinity, and its largest value is 448.
enum class DType : uint8_t {
  kF64,
  kF32,
  kF16,
  kBF16,
  kE4M3,
  kE5M2,
  kI64,
  kI32,
  kI16,
  kI8,
  kU8,
  kBool,
};

inline constexpr DType kAllDTypes[] = {
    DType::kF64, DType::kF32, DType::kF16, DType::kBF16, DType::kE4M3, DType::kE5M2,
    DType::kI64, DType::kI32, DType::kI16, DType::kI8,   DType::kU8,   DType::kBool,
};

// Bytes per element.
constexpr int64_t SizeOf(DType dtype) {
  constexpr int8_t kSizes[] = {8, 4, 2, 2, 1, 1, 8, 4, 2, 1, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr bool IsFloating(DType dtype) { return dtype <= DType::kE5M2; }

// "f32", "bf16", "e4m3" and so on.
std::string_view ToString(DType dtype);

// Reads our names, PyTorch's ("torch.float32", "half") and safetensors', in any letter case.
absl::StatusOr<DType> ParseDType(std::string_view name);

// The dtype of a built-in type.
template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<T, double>)
    return DType::kF64;
  else if constexpr (std::is_same_v<T, float>)
    return DType::kF32;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::kI64;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::kI32;
  else if constexpr (std::is_same_v<T, int16_t>)
    return DType::kI16;
  else if constexpr (std::is_same_v<T, int8_t>)
    return DType::kI8;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return DType::kU8;
  else {
    static_assert(std::is_same_v<T, bool>, "this type is not one of the dtypes");
    return DType::kBool;
  }
}

}  // namespace dtensor

#pragma GCC visibility pop
