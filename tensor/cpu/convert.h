#pragma once

#include <cstddef>
#include <cstdint>

#include "dtensor/tensor/dtype.h"

namespace dtensor::cpu {

// Converts `count` contiguous, aligned elements as Scalar::Store does. The two must not overlap.
void Convert(int64_t count, DType to_dtype, std::byte* to, DType from_dtype, const std::byte* from);

}  // namespace dtensor::cpu
