#pragma once

#include "dtensor/tensor/internal/math/attention.h"

// Attention as fused kernels on a GPU. Both return false, having done nothing, for dtypes, shapes
// or strides that those don't take.
namespace dtensor::math {

bool AttendOnTensorCores(const AttentionInputs& inputs, const Tensor& out, const Tensor& log_sums,
                         bool continues);
bool AttendBackwardOnTensorCores(const AttentionInputs& inputs,
                                 const AttentionGradients& gradients);

}  // namespace dtensor::math
