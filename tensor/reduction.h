#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/scalar.h"

#pragma GCC visibility push(default)

namespace dtensor {

// How addends combine. Integers wrap, max and min propagate NaN, and floats narrower than f32 are
// accumulated in f32. On bool, sum and max are "or", and prod and min are "and".
enum class Reduction : uint8_t { kSum, kAvg, kMax, kMin, kProd };

inline constexpr Reduction kAllReductions[] = {Reduction::kSum, Reduction::kAvg, Reduction::kMax,
                                               Reduction::kMin, Reduction::kProd};

std::string_view ToString(Reduction reduction);

// Reads "sum", "avg", "max", "min" and "prod", also "mean" and "product", in any letter case.
absl::StatusOr<Reduction> ParseReduction(std::string_view name);

// Internal. Refuses avg on integers, which would have to round.
absl::Status CheckReduction(Reduction reduction, DType dtype);

// Internal. Whether the reduction of some of the addends can be stored in `dtype`. f16 and float8
// lack the range of the f32 that accumulates them, so it could overflow where the whole does not.
constexpr bool HoldsPartialResults(DType dtype, Reduction reduction) {
  return reduction == Reduction::kMax || reduction == Reduction::kMin ||
         (dtype != DType::kF16 && dtype != DType::kE4M3 && dtype != DType::kE5M2);
}

// Internal. The addend that changes nothing. Avg has none, and must not be passed.
Scalar IdentityOf(Reduction reduction, DType dtype);

}  // namespace dtensor

#pragma GCC visibility pop
