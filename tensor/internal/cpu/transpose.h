#pragma once

#include <cstddef>

#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/shape.h"

namespace dtensor::cpu {

// A strided copy whose two sides are contiguous along different dims, in tiles that are turned in
// registers. Returns false, having done nothing, for any other.
bool CopyTransposed(DType dtype, DimsView sizes, std::byte* to, DimsView to_strides,
                    const std::byte* from, DimsView from_strides);

}  // namespace dtensor::cpu
