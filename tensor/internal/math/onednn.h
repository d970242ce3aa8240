#pragma once

#include "dtensor/tensor/tensor.h"

namespace dtensor::math {

// For 3-D tensors that aren't empty. `bias` may be undefined. Returns false, having done nothing,
// if this CPU has no fast way for a dtype narrower than f32.
bool MultiplyWithOneDnn(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                        bool accumulates, bool is_one_off);

// Whether it will take the route that first packs the matrices into blocks, which has no bias.
bool IsBetterPacked(const Tensor& a, const Tensor& b);

}  // namespace dtensor::math
