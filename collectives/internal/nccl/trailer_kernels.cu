#include "dtensor/collectives/internal/nccl/trailer_kernels.h"

namespace dtensor::nccl {
namespace {

__global__ void __launch_bounds__(kTrailerThreads) Stamp(const __grid_constant__ TrailerJob job) {
  job.Stamp(threadIdx.x);
}

__global__ void __launch_bounds__(kTrailerThreads) Judge(const __grid_constant__ TrailerJob job) {
  if (__syncthreads_or(job.FindsFault(threadIdx.x)) && threadIdx.x == 0) job.Report();
}

cudaError_t Launch(void (*kernel)(TrailerJob), const TrailerJob& job, cudaStream_t stream) {
  void* arguments[] = {const_cast<TrailerJob*>(&job)};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), 1, kTrailerThreads, arguments, 0,
                          stream);
}

}  // namespace

cudaError_t LaunchStamp(const TrailerJob& job, cudaStream_t stream) {
  return Launch(Stamp, job, stream);
}

cudaError_t LaunchJudge(const TrailerJob& job, cudaStream_t stream) {
  return Launch(Judge, job, stream);
}

cudaError_t LoadTrailerKernels() {
  cudaFuncAttributes attributes;
  const cudaError_t code = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(Stamp));
  if (code != cudaSuccess) return code;
  return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(Judge));
}

}  // namespace dtensor::nccl
