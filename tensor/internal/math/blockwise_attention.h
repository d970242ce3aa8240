#pragma once

#include "dtensor/tensor/internal/math/attention.h"

// attention.h as matmuls and a softmax over blocks of queries. It is for a GPU, and for the few
// queries of generation, which read a cache where it lies.
namespace dtensor::math {

void AttendByBlocks(const AttentionInputs& inputs, const Tensor& out, const Tensor& log_sums,
                    bool continues);
void AttendBackwardByBlocks(const AttentionInputs& inputs, const AttentionGradients& gradients);

}  // namespace dtensor::math
