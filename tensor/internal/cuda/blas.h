#pragma once

#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::cuda {

// Enqueues Gpu::Multiply with cuBLASLt. The tensors' GPU must be the current one.
bool MultiplyWithBlas(const Tensor& out, const Tensor& a, const Tensor& b,
                      const Gpu::Product& options, CudaStream stream);

}  // namespace dtensor::cuda
