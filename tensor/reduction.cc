#include "dtensor/tensor/reduction.h"

#include <cassert>
#include <limits>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

Scalar Extreme(DType dtype, bool highest) {
  const double sign = highest ? 1 : -1;
  if (dtype == DType::kE4M3) return sign * 448;
  if (IsFloating(dtype)) return sign * std::numeric_limits<double>::infinity();
  if (dtype == DType::kBool) return highest;
  if (dtype == DType::kU8) return highest ? 255 : 0;
  const int64_t largest = std::numeric_limits<int64_t>::max() >> (64 - 8 * SizeOf(dtype));
  return highest ? largest : -largest - 1;
}

}  // namespace

std::string_view ToString(Reduction reduction) {
  constexpr std::string_view kNames[] = {"sum", "avg", "max", "min", "prod"};
  return kNames[static_cast<int>(reduction)];
}

absl::StatusOr<Reduction> ParseReduction(std::string_view name) {
  for (const Reduction reduction : kAllReductions) {
    if (absl::EqualsIgnoreCase(name, ToString(reduction))) return reduction;
  }
  if (absl::EqualsIgnoreCase(name, "mean")) return Reduction::kAvg;
  if (absl::EqualsIgnoreCase(name, "product")) return Reduction::kProd;
  return Invalid("unknown reduction ", Quoted(name), "; use sum, avg, max, min or prod");
}

absl::Status CheckReduction(Reduction reduction, DType dtype) {
  if (reduction != Reduction::kAvg || IsFloating(dtype)) return absl::OkStatus();
  return Invalid("avg is not defined on ", ToString(dtype), "; use sum, or a floating dtype");
}

Scalar IdentityOf(Reduction reduction, DType dtype) {
  assert(reduction != Reduction::kAvg);
  if (reduction == Reduction::kMax) return Extreme(dtype, /*highest=*/false);
  if (reduction == Reduction::kMin) return Extreme(dtype, /*highest=*/true);
  return reduction == Reduction::kProd ? 1 : 0;
}

}  // namespace dtensor
