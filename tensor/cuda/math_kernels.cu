#include "dtensor/tensor/cuda/math_kernels.h"

#include "dtensor/tensor/cuda/math_body.h"

namespace dtensor::cuda {
namespace {

using math::warp::kWarpThreads;

constexpr int kWarpsPerBlock = 4;
constexpr int64_t kMostBlocks = 1 << 30;

template <void (*kBody)(const math::Task&)>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpThreads)
    RunMath(const __grid_constant__ math::Launch launch) {
  int64_t task = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpThreads;
  for (; task < launch.tasks; task += int64_t{gridDim.x} * kWarpsPerBlock) {
    kBody(math::Task(launch, task));
  }
}

struct EntryPoint {
  template <void (*kBody)(const math::Task&)>
  const void* operator()() const {
    return reinterpret_cast<const void*>(RunMath<kBody>);
  }
};

}  // namespace

cudaError_t LaunchMath(const math::Launch& launch, cudaStream_t stream) {
  const int64_t blocks = (launch.tasks + kWarpsPerBlock - 1) / kWarpsPerBlock;
  void* arguments[] = {const_cast<math::Launch*>(&launch)};
  return cudaLaunchKernel(math::warp::WithBody(launch.kernel, EntryPoint()),
                          static_cast<unsigned>(blocks < kMostBlocks ? blocks : kMostBlocks),
                          kWarpsPerBlock * kWarpThreads, arguments, 0, stream);
}

cudaError_t LoadMathKernels() {
  for (int kernel = 0; kernel <= static_cast<int>(math::Kernel::kLast); ++kernel) {
    const void* entry = math::warp::WithBody(static_cast<math::Kernel>(kernel), EntryPoint());
    cudaFuncAttributes attributes;
    if (const cudaError_t code = cudaFuncGetAttributes(&attributes, entry); code != cudaSuccess) {
      return code;
    }
  }
  return cudaSuccess;
}

}  // namespace dtensor::cuda
