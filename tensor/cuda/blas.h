#pragma once

#include "dtensor/tensor/stream.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor::cuda {

// Enqueues Gpu::Multiply with cuBLASLt. Its GPU must be the current one.
void MultiplyWithBlas(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulates,
                      CudaStream stream);

}  // namespace dtensor::cuda
