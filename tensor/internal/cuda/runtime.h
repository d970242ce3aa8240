#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace dtensor::cuda {

// Throws Error, with CUDA's own words, unless `code` is cudaSuccess.
void Check(cudaError_t code, std::string_view what);

// Host memory that every GPU can read and write at the same address, and copy without the host.
// Pinning is slow and unpinning waits for all kernels, so it is never freed: keep it for reuse.
std::byte* AllocatePinned(int64_t bytes);

// Makes a GPU the thread's current one, and then puts the caller's back.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int restored_ = -1;
};

}  // namespace dtensor::cuda
