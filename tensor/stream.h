#pragma once

#include "dtensor/tensor/device.h"

#pragma GCC visibility push(default)

// From <cuda_runtime.h>.
struct CUstream_st;

namespace dtensor {

// The same type as cudaStream_t. Null is the legacy default stream.
using CudaStream = CUstream_st*;

// The stream on which this thread's work on `device` is ordered: that of the innermost StreamScope
// for the device, or else the default stream.
CudaStream CurrentStream(Device device);

// While it lives, this thread's tensor work and calls on `device` are ordered on the caller's
// stream, which must outlive the tensors made meanwhile. As in CUDA, work on different streams is
// not ordered unless the caller orders it. Memory is never reused while any stream needs it for
// this library's work.
class StreamScope {
 public:
  StreamScope(Device device, CudaStream stream);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

 private:
  friend CudaStream CurrentStream(Device device);

  const Device device_;
  CudaStream stream_;
  const StreamScope* const outer_;
};

}  // namespace dtensor

#pragma GCC visibility pop
