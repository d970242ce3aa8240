#pragma once

#include <cuda_runtime_api.h>

#include "dtensor/tensor/internal/cuda/kernel_body.h"
#include "dtensor/tensor/internal/cuda/transpose_body.h"

// Launches on the current device. kernels.cu has the real ones, and testing/gpu their fakes.
namespace dtensor::cuda {

// The bases are kernel parameters, of which there may be 32,764 bytes.
inline constexpr int kMostBases = 4000;

// A fill or a copy that is passed whole, and so needs no table in the GPU's memory.
struct LoneTask {
  Task task;
  Operand operands[2];
  std::byte* bases[2];
};

cudaError_t LaunchLoneTask(const LoneTask& lone, int64_t blocks, cudaStream_t stream);

// The grid's tasks and operands are in the GPU's memory, and its bases on the host.
cudaError_t LaunchGrid(const Grid& grid, int base_count, int64_t blocks, bool may_reduce,
                       cudaStream_t stream);

cudaError_t LaunchTransposition(const Transposition& work, cudaStream_t stream);

// CUDA loads a kernel on first use, which may wait for the kernels that are running, NCCL's too.
cudaError_t LoadKernels();

}  // namespace dtensor::cuda
