#include "dtensor/tensor/scalar.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/internal/narrow_float.h"

namespace dtensor {
namespace {

// Elements in files and foreign memory may be misaligned.
template <typename T>
T Read(const void* element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

template <typename T>
void Write(T value, void* element) {
  std::memcpy(element, &value, sizeof(T));
}

}  // namespace

Scalar Scalar::Load(DType dtype, const void* element) {
  switch (dtype) {
    case DType::kF64:
      return Read<double>(element);
    case DType::kF32:
      return Read<float>(element);
    case DType::kF16:
      return Float16::Decode(Read<uint16_t>(element));
    case DType::kBF16:
      return BFloat16::Decode(Read<uint16_t>(element));
    case DType::kE4M3:
      return Float8E4M3::Decode(Read<uint8_t>(element));
    case DType::kE5M2:
      return Float8E5M2::Decode(Read<uint8_t>(element));
    case DType::kI64:
      return Read<int64_t>(element);
    case DType::kI32:
      return Read<int32_t>(element);
    case DType::kI16:
      return Read<int16_t>(element);
    case DType::kI8:
      return Read<int8_t>(element);
    case DType::kU8:
      return Read<uint8_t>(element);
    case DType::kBool:
      return Read<uint8_t>(element) != 0;
  }
  __builtin_unreachable();
}

void Scalar::Store(DType dtype, void* element) const {
  switch (dtype) {
    case DType::kF64:
      return Write(ToDouble(), element);
    case DType::kF32:
      return Write(is_integer_ ? static_cast<float>(integer_) : static_cast<float>(real_), element);
    case DType::kF16:
      return Write(Float16::Encode(ToDouble()), element);
    case DType::kBF16:
      return Write(BFloat16::Encode(ToDouble()), element);
    case DType::kE4M3:
      return Write(Float8E4M3::Encode(ToDouble()), element);
    case DType::kE5M2:
      return Write(Float8E5M2::Encode(ToDouble()), element);
    case DType::kI64:
      return Write(ToInteger(), element);
    case DType::kI32:
      return Write(static_cast<uint32_t>(ToInteger()), element);
    case DType::kI16:
      return Write(static_cast<uint16_t>(ToInteger()), element);
    case DType::kI8:
    case DType::kU8:
      return Write(static_cast<uint8_t>(ToInteger()), element);
    case DType::kBool:
      return Write(ToDouble() != 0, element);
  }
}

int64_t Scalar::ToInteger() const {
  if (is_integer_) return integer_;
  if (std::isnan(real_)) return 0;
  if (real_ >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(real_, -0x1p63));
}

std::string Scalar::ToString() const {
  return is_integer_ ? absl::StrCat(integer_) : absl::StrCat(real_);
}

}  // namespace dtensor
