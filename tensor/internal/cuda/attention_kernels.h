#pragma once

#include <cuda_runtime_api.h>

#include "dtensor/tensor/internal/math/attention_launch.h"

// Launches on the current device. attention_kernels.cu has the real ones, and testing/gpu a fake.
namespace dtensor::cuda {

cudaError_t LaunchAttention(const math::AttentionLaunch& launch, cudaStream_t stream);

// As LoadKernels. It must come before a launch.
cudaError_t LoadAttentionKernels();

}  // namespace dtensor::cuda
