#pragma once

#include <cuda_runtime_api.h>

#include "dtensor/tensor/internal/cuda/math_variants.h"

// Launches on the current device. math_kernels.cu has the real ones, and testing/gpu their fakes.
namespace dtensor::cuda {

inline constexpr int kWarpThreads = 32;

// `variant` counts in kMathVariants. `group_threads` is a power of two, up to kWarpThreads.
cudaError_t LaunchMath(int variant, const math::Launch& launch, int group_threads,
                       cudaStream_t stream);

struct MathList {
  // In the GPU's memory.
  const math::Launch* launches;
  int count;
  int64_t tasks;
};
// Each group is a warp.
cudaError_t LaunchMathList(int variant, const MathList& list, cudaStream_t stream);

// See LoadKernels.
cudaError_t LoadMathKernels();

}  // namespace dtensor::cuda
