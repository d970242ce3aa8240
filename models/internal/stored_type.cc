#include "dtensor/models/internal/stored_type.h"

#include <algorithm>
#include <limits>

#include "dtensor/base/status_util.h"

namespace dtensor::models {
namespace {

// The dtypes come first, in their order.
constexpr StoredType kTypes[] = {
    {"f64", DType::kF64, "F64", "float64", "DoubleStorage"},
    {"f32", DType::kF32, "F32", "float32", "FloatStorage"},
    {"f16", DType::kF16, "F16", "float16", "HalfStorage"},
    {"bf16", DType::kBF16, "BF16", "bfloat16", "BFloat16Storage"},
    {"e4m3", DType::kE4M3, "F8_E4M3", "float8_e4m3fn", ""},
    {"e5m2", DType::kE5M2, "F8_E5M2", "float8_e5m2", ""},
    {"i64", DType::kI64, "I64", "int64", "LongStorage"},
    {"i32", DType::kI32, "I32", "int32", "IntStorage"},
    {"i16", DType::kI16, "I16", "int16", "ShortStorage"},
    {"i8", DType::kI8, "I8", "int8", "CharStorage"},
    {"u8", DType::kU8, "U8", "uint8", "ByteStorage"},
    {"bool", DType::kBool, "BOOL", "bool", "BoolStorage"},
    {"u64", DType::kI64, "U64", "uint64", ""},
    {"u32", DType::kI32, "U32", "uint32", ""},
    {"u16", DType::kI16, "U16", "uint16", ""},
    {"c64", DType::kI64, "C64", "complex64", "ComplexFloatStorage"},
    {"e8m0", DType::kU8, "F8_E8M0", "float8_e8m0fnu", ""},
    {"e4m3fnuz", DType::kU8, "F8_E4M3FNUZ", "float8_e4m3fnuz", ""},
    {"e5m2fnuz", DType::kU8, "F8_E5M2FNUZ", "float8_e5m2fnuz", ""},
    {"c128", DType::kI64, "", "complex128", "ComplexDoubleStorage", 2},
    {"e2m1x2", DType::kU8, "F4", "float4_e2m1fn_x2", "", 1, 2},
    {"e2m3x4", DType::kU8, "F6_E2M3", "", "", 3, 4},
    {"e3m2x4", DType::kU8, "F6_E3M2", "", "", 3, 4},
};

}  // namespace

const StoredType& StoredType::Of(DType dtype) { return kTypes[static_cast<int>(dtype)]; }

absl::Status StoredType::CheckShape(DimsView shape) const {
  DT_RETURN_IF_ERROR(dtensor::CheckShape(shape, dtype));
  if (lanes == 1 && packed == 1) return absl::OkStatus();
  const int64_t most = std::numeric_limits<int64_t>::max() / size() / packed;
  if (NumElements(shape) <= most && (shape.empty() || shape.back() <= most))
    return absl::OkStatus();
  return Invalid("the size of ", name, "[", ShapeToString(shape), "] overflows");
}

const StoredType* StoredType::Find(std::string_view StoredType::* field, std::string_view value) {
  const StoredType* found = std::ranges::find(kTypes, value, field);
  return found == std::end(kTypes) || value.empty() ? nullptr : found;
}

}  // namespace dtensor::models
