#pragma once

#include <cstddef>
#include <cstdint>

#include "dtensor/tensor/dtype.h"

namespace dtensor::cpu {

// Whether an f32 holds all its values, so that a conversion through one rounds once.
inline bool FitsInFloat(DType dtype) { return IsFloating(dtype) && dtype != DType::kF64; }

// Converts `count` contiguous, aligned elements as Scalar::Store does. The two must not overlap.
void Convert(int64_t count, DType to_dtype, std::byte* to, DType from_dtype, const std::byte* from);

}  // namespace dtensor::cpu
