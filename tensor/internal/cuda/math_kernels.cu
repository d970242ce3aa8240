#include "dtensor/tensor/internal/cuda/math_kernels.h"

#include <utility>

#include "dtensor/tensor/internal/cuda/math_body.h"

namespace dtensor::cuda {
namespace {

constexpr int kBlockThreads = 128;
// On one multiprocessor. Without a bound, ptxas spills registers to fit more.
constexpr int kFewestBlocks = 4;
constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;

__device__ int64_t TaskOfGroup() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

template <math::Body kBody, math::OperandKinds kOperands>
__global__ void __launch_bounds__(kBlockThreads, kFewestBlocks)
    RunMath(const __grid_constant__ math::Launch launch) {
  if (TaskOfGroup() < launch.tasks) kBody(math::Task(launch, TaskOfGroup(), kOperands));
}

template <math::Body kBody, math::OperandKinds kOperands>
__global__ void __launch_bounds__(kBlockThreads, kFewestBlocks) RunMathList(const MathList list) {
  if (TaskOfGroup() >= list.tasks) return;
  const math::Launch& launch = math::warp::LaunchOfTask(list.launches, list.count, TaskOfGroup());
  kBody(math::Task(launch, TaskOfGroup() - launch.first_task, kOperands));
}

template <size_t kIndex>
const void* EntryPoint() {
  constexpr MathVariant kVariant = kMathVariants.variants[kIndex];
  constexpr math::Body kBody = math::warp::BodyOfVariant<kIndex>();
  if constexpr (kVariant.is_list) {
    return reinterpret_cast<const void*>(RunMathList<kBody, kVariant.operands>);
  } else {
    return reinterpret_cast<const void*>(RunMath<kBody, kVariant.operands>);
  }
}

template <size_t... kIndices>
const void* EntryPoint(size_t variant, std::index_sequence<kIndices...> /*all*/) {
  static const void* const kEntryPoints[] = {EntryPoint<kIndices>()...};
  return kEntryPoints[variant];
}

const void* EntryPoint(size_t variant) {
  return EntryPoint(variant, std::make_index_sequence<kMathVariants.size>());
}

cudaError_t Start(int variant, const void* argument, int64_t tasks, int group_threads,
                  cudaStream_t stream) {
  const int groups = kBlockThreads / group_threads;
  const int64_t blocks = (tasks + groups - 1) / groups;
  if (blocks > kMostBlocks) return cudaErrorInvalidConfiguration;
  void* arguments[] = {const_cast<void*>(argument)};
  return cudaLaunchKernel(EntryPoint(variant), static_cast<unsigned>(blocks),
                          dim3(group_threads, groups), arguments, 0, stream);
}

}  // namespace

cudaError_t LaunchMath(int variant, const math::Launch& launch, int group_threads,
                       cudaStream_t stream) {
  return Start(variant, &launch, launch.tasks, group_threads, stream);
}

cudaError_t LaunchMathList(int variant, const MathList& list, cudaStream_t stream) {
  return Start(variant, &list, list.tasks, kWarpThreads, stream);
}

cudaError_t LoadMathKernels() {
  for (size_t variant = 0; variant < kMathVariants.size; ++variant) {
    cudaFuncAttributes attributes;
    if (const cudaError_t code = cudaFuncGetAttributes(&attributes, EntryPoint(variant));
        code != cudaSuccess)
      return code;
  }
  return cudaSuccess;
}

}  // namespace dtensor::cuda
