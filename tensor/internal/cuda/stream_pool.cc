#include "dtensor/tensor/internal/cuda/stream_pool.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/error.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::cuda {

StreamOrderedPool::StreamOrderedPool(int index) : device_(Device::Cuda(index)) {
  const DeviceScope scope(index);
  const cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned,
                                    .handleTypes = cudaMemHandleTypeNone,
                                    .location = {cudaMemLocationTypeDevice, index}};
  Check(cudaMemPoolCreate(&pool_, &properties), "making a memory pool");
  // By default a pool gives its free memory back at every synchronisation.
  uint64_t kept_bytes = std::numeric_limits<uint64_t>::max();
  Check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "making a memory pool");
}

absl::StatusOr<Storage> StreamOrderedPool::Allocate(int64_t bytes) {
  bytes = std::max(bytes, kAlignment);
  CudaStream stream = CurrentStream(device_);
  void* data = nullptr;
  try {
    const DeviceScope scope(device_.index);
    Check(cudaMallocFromPoolAsync(&data, bytes, pool_, stream), "allocating");
  } catch (const Error& error) {
    if (!absl::IsResourceExhausted(error.status())) return error.status();
    return absl::ResourceExhaustedError(absl::StrCat(
        "out of memory: can't allocate ", FormatBytes(bytes), " on ", device_.ToString()));
  }
  const std::lock_guard lock(mutex_);
  if (spare_records_.empty()) spare_records_.push_back(std::make_unique<Block>());
  Block* block = spare_records_.back().release();
  spare_records_.pop_back();
  block->data = static_cast<std::byte*>(data);
  block->capacity = bytes;
  block->device = device_;
  block->stream = stream;
  block->allocator = shared_from_this();
  used_bytes_ += bytes;
  high_water_bytes_ = std::max(high_water_bytes_, used_bytes_);
  return Storage(block);
}

int64_t StreamOrderedPool::high_water_bytes() const {
  const std::lock_guard lock(mutex_);
  return high_water_bytes_;
}

void StreamOrderedPool::Recycle(Block* block) {
  try {
    const DeviceScope scope(device_.index);
    Check(cudaFreeAsync(block->data, *block->stream), "freeing");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA has failed, or shut down at exit.
  }
  const std::lock_guard lock(mutex_);
  used_bytes_ -= block->capacity;
  spare_records_.emplace_back(block);
}

}  // namespace dtensor::cuda
