#pragma once

#include "dtensor/tensor/tensor.h"

namespace dtensor::math {

// A product of matrices on the CPU, the first with few rows, as in generating one token. It reads
// the second once, at the speed of memory, and generates no code for its shapes. Returns false, and
// does nothing, if the product isn't of that kind. The arguments are those of MatMul.
bool MultiplyIfThin(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                    bool accumulates);

}  // namespace dtensor::math
