#pragma once

#include "dtensor/collectives/exchange.h"

namespace dtensor {

// Whether a library like NCCL gives what Reduction promises, for a collective on `dtype`. An avg is
// the library's sum, divided afterwards, since NCCL would multiply by a rounded 1/n first.
inline bool IsSoundNatively(const Exchange::Collective& collective, DType dtype) {
  using enum Exchange::Collective::Kind;
  if (collective.kind != kReduceScatter && collective.kind != kAllReduce) return true;
  const Reduction reduction = collective.reduction;
  // NCCL has no i16, and rounds to the dtype at every hop.
  if (dtype == DType::kI16 || !HoldsPartialResults(dtype, reduction)) return false;
  // Its max and min drop a NaN.
  return !IsFloating(dtype) || (reduction != Reduction::kMax && reduction != Reduction::kMin);
}

}  // namespace dtensor
