#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/functional/function_ref.h"
#include "dtensor/testing/gpu/fakes.h"

namespace dtensor::testing::gpu {

// The point of a stream after its first `count` pieces of work.
struct Point {
  CUstream_st* stream = nullptr;
  uint64_t count = 0;
};

struct Work {
  // Returns whether it has ended, and sets `progressed` if it got anything done.
  std::function<bool(bool& progressed)> run = nullptr;
  Point after = {};
  // Only for NCCL's kernels: whether a peer is waiting for it.
  std::function<bool()> is_wanted = nullptr;
  uint64_t serial = 0;
};

}  // namespace dtensor::testing::gpu

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
struct CUstream_st {
  int device;
  bool is_destroyed = false;
  std::deque<dtensor::testing::gpu::Work> queue = {};
  // The places of the NCCL kernels in the queue.
  std::deque<uint64_t> nccl_kernels = {};
  uint64_t ended = 0;
  uint64_t demanded = 0;
};

struct CUevent_st {
  int device;
  dtensor::testing::gpu::Point point = {};
};
// NOLINTEND(readability-identifier-naming)

namespace dtensor::testing::gpu {

// Adds a line to the file that FAKE_CALL_LOG names, once in each process.
void NoteCall(const std::string& call);

// The simulated GPUs of this process. One lock guards them all.
class Machine {
 public:
  // Holds the lock while it lives.
  class Access {
   public:
    Access();
    Machine& operator*() const { return machine_; }
    Machine* operator->() const { return &machine_; }
    // Runs what has been demanded until `is_met`, and lets go of the lock while it can't.
    void WaitUntil(absl::FunctionRef<bool()> is_met);

   private:
    Machine& machine_;
    std::unique_lock<std::mutex> lock_;
  };

  // Whether an ancestor of this process had made them.
  static bool IsInherited();
  static int& CurrentDevice();
  int device_count() const { return static_cast<int>(devices_.size()); }
  Counts& counts(int device) { return devices_[device].counts; }

  // Returns false, for use in a condition.
  bool Violate(const std::string& contract);
  std::vector<std::string> TakeViolations();
  cudaError_t StickyError(int device) const { return devices_[device].error; }

  CUstream_st* MakeStream(int device);
  // The stream that `handle` names, which must be on `device`, or else null.
  CUstream_st* StreamOf(cudaStream_t handle, int device);
  static Point EndOf(CUstream_st* stream) { return {stream, stream->ended + stream->queue.size()}; }
  static bool IsReached(Point point) {
    return point.stream == nullptr || point.stream->ended >= point.count;
  }
  void Enqueue(CUstream_st* stream, Work work);
  void Enqueue(CUstream_st* stream, std::function<void()> run);
  static void Demand(Point point);
  void DemandAll(int device);
  // Runs demanded work until none can go on.
  void Pump();

  // The memory exists from and until those points of the stream.
  void* Allocate(CUstream_st* stream, size_t bytes);
  void Free(CUstream_st* stream, const void* address);
  // Host memory that every GPU may touch, at any time. It is never freed.
  void* AllocatePinned(size_t bytes);
  bool IsPinned(const void* address, int64_t begin, int64_t end) const;
  static bool IsDeviceAddress(const void* address);
  // The host's memory for the bytes from `address + begin` to `address + end`, as a pointer to
  // `address`; or null, unless they are all in one live allocation on `device`.
  std::byte* Resolve(int device, const void* address, int64_t begin, int64_t end);

 private:
  struct Device {
    CUstream_st* default_stream = nullptr;
    CUstream_st* in_nccl = nullptr;
    Counts counts;
    cudaError_t error = cudaSuccess;
    size_t used_bytes = 0;
    size_t pool_bytes = 0;
  };
  struct Allocation {
    int device;
    size_t bytes;
    std::unique_ptr<std::byte[]> memory = nullptr;
  };

  Machine();
  bool CanRun(CUstream_st& stream);
  bool RunNewest();
  void ServePeers();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Device> devices_;
  std::deque<CUstream_st> streams_;
  uint64_t serial_ = 0;
  bool has_server_ = false;
  // By device address, none of which is used twice.
  std::map<uintptr_t, Allocation> allocations_;
  uintptr_t next_address_;
  std::map<uintptr_t, std::vector<std::byte>> pinned_;
  std::vector<std::string> violations_;
};

// Enqueues a kernel of the current device. It is given the machine and that device when it runs.
cudaError_t LaunchKernel(int64_t blocks, cudaStream_t handle,
                         std::function<void(Machine&, int)> kernel);

}  // namespace dtensor::testing::gpu
