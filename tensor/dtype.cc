#include "dtensor/tensor/dtype.h"

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

// In the order of DType: our name, safetensors', PyTorch's, and other common ones.
constexpr std::string_view kNames[][5] = {
    {"f64", "F64", "float64", "double", "fp64"},
    {"f32", "F32", "float32", "float", "fp32"},
    {"f16", "F16", "float16", "half", "fp16"},
    {"bf16", "BF16", "bfloat16"},
    {"e4m3", "F8_E4M3", "float8_e4m3fn", "e4m3fn"},
    {"e5m2", "F8_E5M2", "float8_e5m2"},
    {"i64", "I64", "int64", "long"},
    {"i32", "I32", "int32", "int"},
    {"i16", "I16", "int16", "short"},
    {"i8", "I8", "int8"},
    {"u8", "U8", "uint8"},
    {"bool", "BOOL"},
};

}  // namespace

std::string_view ToString(DType dtype) { return kNames[static_cast<int>(dtype)][0]; }

absl::StatusOr<DType> ParseDType(std::string_view name) {
  const std::string_view bare = name.substr(absl::StartsWithIgnoreCase(name, "torch.") ? 6 : 0);
  for (const DType dtype : kAllDTypes) {
    for (const std::string_view known : kNames[static_cast<int>(dtype)]) {
      if (!known.empty() && absl::EqualsIgnoreCase(bare, known)) return dtype;
    }
  }
  return Invalid("unknown dtype ", Quoted(name),
                 "; use one of f64 f32 f16 bf16 e4m3 e5m2 i64 i32 i16 i8 u8 bool");
}

}  // namespace dtensor
