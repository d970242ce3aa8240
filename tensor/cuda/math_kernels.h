#pragma once

#include <cuda_runtime_api.h>

#include "dtensor/tensor/math/launch.h"

// math_kernels.cu has the real ones, and testing/gpu their doubles.
namespace dtensor::cuda {

// On the current device.
cudaError_t LaunchMath(const math::Launch& launch, cudaStream_t stream);
// As LoadKernels.
cudaError_t LoadMathKernels();

}  // namespace dtensor::cuda
