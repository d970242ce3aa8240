#pragma once

#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::cuda {

// These enqueue Gpu::Multiply and MultiplyFloat8 with cuBLASLt. Their GPU must be the current one.
bool MultiplyWithBlas(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulates,
                      CudaStream stream);
bool MultiplyFloat8WithBlas(const Tensor& out, const Tensor& a, const Tensor& b,
                            const Gpu::Float8Product& options, CudaStream stream);

}  // namespace dtensor::cuda
