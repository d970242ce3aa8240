#include "dtensor/tensor/internal/cuda/runtime.h"

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/error.h"

namespace dtensor::cuda {
namespace {

// Whether this thread has used any GPU. Only the driver can tell.
bool HasContext() {
  using GetContext = int (*)(void**);
  static const GetContext get_context = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault,
                                     nullptr);
    return reinterpret_cast<GetContext>(function);
  }();
  void* context = nullptr;
  return get_context == nullptr || (get_context(&context) == 0 && context != nullptr);
}

}  // namespace

void Check(cudaError_t code, std::string_view what) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Or the caller's next check would find it.
  throw Error(absl::Status(code == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                             : absl::StatusCode::kInternal,
                           absl::StrCat("CUDA failed in ", what, ": ", cudaGetErrorString(code))));
}

std::byte* AllocatePinned(int64_t bytes) {
  void* data = nullptr;
  Check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped), "pinning memory");
  return static_cast<std::byte*>(data);
}

DeviceScope::DeviceScope(int index) {
  Check(cudaGetDevice(&restored_), "finding the current GPU");
  const bool is_current = restored_ == index;
  // A new thread is on GPU 0. Going back there would give every rank a context on it.
  if (is_current || !HasContext()) restored_ = -1;
  if (!is_current) Check(cudaSetDevice(index), "selecting a GPU");
}

DeviceScope::~DeviceScope() {
  if (restored_ >= 0) cudaSetDevice(restored_);
}

}  // namespace dtensor::cuda
