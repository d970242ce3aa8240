#include "dtensor/tensor/internal/cuda/kernels.h"

namespace dtensor::cuda {
namespace {

// Large parameters make a launch slower, and few calls have many tensors.
constexpr int kFewBases = 32;

template <int kBases>
struct Parameters {
  const Task* tasks;
  int task_count;
  const Operand* operands;
  std::byte* bases[kBases];
};

// Without __grid_constant__, taking a parameter's address would copy it for every thread.
__global__ void __launch_bounds__(kThreadsPerBlock)
    RunLoneTask(const __grid_constant__ LoneTask lone) {
  Worker({&lone.task, 1, lone.operands, lone.bases}, blockIdx.x, threadIdx.x).Run<false>();
}

template <int kBases, bool kMayReduce>
__global__ void __launch_bounds__(kThreadsPerBlock)
    RunGrid(const __grid_constant__ Parameters<kBases> grid) {
  Worker({grid.tasks, grid.task_count, grid.operands, grid.bases}, blockIdx.x, threadIdx.x)
      .Run<kMayReduce>();
}

template <int kBytes>
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    Transpose(const __grid_constant__ Transposition work) {
  TransposeSquare<kBytes>(work, blockIdx.x, threadIdx.x);
}

// Unlike <<<...>>>, this returns its own error, and not one left by the caller's earlier work.
template <typename Argument>
cudaError_t Launch(void (*kernel)(Argument), const Argument& argument, int64_t blocks,
                   cudaStream_t stream) {
  void* arguments[] = {const_cast<Argument*>(&argument)};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<unsigned>(blocks),
                          kThreadsPerBlock, arguments, 0, stream);
}

template <int kBases>
cudaError_t LaunchWith(const Grid& grid, int base_count, int64_t blocks, bool may_reduce,
                       cudaStream_t stream) {
  Parameters<kBases> parameters{grid.tasks, grid.task_count, grid.operands, {}};
  memcpy(parameters.bases, grid.bases, base_count * sizeof(std::byte*));
  return Launch(may_reduce ? RunGrid<kBases, true> : RunGrid<kBases, false>, parameters, blocks,
                stream);
}

}  // namespace

cudaError_t LaunchLoneTask(const LoneTask& lone, int64_t blocks, cudaStream_t stream) {
  return Launch(RunLoneTask, lone, blocks, stream);
}

cudaError_t LaunchGrid(const Grid& grid, int base_count, int64_t blocks, bool may_reduce,
                       cudaStream_t stream) {
  return base_count <= kFewBases
             ? LaunchWith<kFewBases>(grid, base_count, blocks, may_reduce, stream)
             : LaunchWith<kMostBases>(grid, base_count, blocks, may_reduce, stream);
}

cudaError_t LaunchTransposition(const Transposition& work, cudaStream_t stream) {
  const int bytes = work.element_bytes;
  return Launch(bytes == 1   ? Transpose<1>
                : bytes == 2 ? Transpose<2>
                             : Transpose<4>,
                work, work.blocks(), stream);
}

cudaError_t LoadKernels() {
  const void* const kernels[] = {reinterpret_cast<const void*>(RunLoneTask),
                                 reinterpret_cast<const void*>(Transpose<1>),
                                 reinterpret_cast<const void*>(Transpose<2>),
                                 reinterpret_cast<const void*>(Transpose<4>),
                                 reinterpret_cast<const void*>(RunGrid<kFewBases, false>),
                                 reinterpret_cast<const void*>(RunGrid<kFewBases, true>),
                                 reinterpret_cast<const void*>(RunGrid<kMostBases, false>),
                                 reinterpret_cast<const void*>(RunGrid<kMostBases, true>)};
  for (const void* kernel : kernels) {
    cudaFuncAttributes attributes;
    if (const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel); code != cudaSuccess) {
      return code;
    }
  }
  return cudaSuccess;
}

}  // namespace dtensor::cuda
