#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace dtensor::cuda {

// Throws Error, with CUDA's own words, unless `code` is cudaSuccess.
void Check(cudaError_t code, std::string_view what);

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
