#pragma once

#include <cuda_runtime_api.h>

#include "dtensor/collectives/internal/nccl/trailer_body.h"

// Launches on the current device. trailer_kernels.cu has the real ones, and testing/gpu their
// fakes.
namespace dtensor::nccl {

cudaError_t LaunchStamp(const TrailerJob& job, cudaStream_t stream);
cudaError_t LaunchJudge(const TrailerJob& job, cudaStream_t stream);

// CUDA loads a kernel on first use, which may wait for the kernels that are running, NCCL's too.
cudaError_t LoadTrailerKernels();

}  // namespace dtensor::nccl
