#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "dtensor/tensor/allocator.h"

namespace dtensor::cuda {

// One GPU's memory, from a CUDA pool of our own that keeps what is freed. A block is allocated in
// the order of the current stream, and freed in the order of that same stream.
class StreamOrderedPool final : public Allocator {
 public:
  // Throws Error.
  explicit StreamOrderedPool(int index);

  Device device() const override { return device_; }
  absl::StatusOr<Storage> Allocate(int64_t bytes) override;

  // The most that was ever in use at once.
  int64_t high_water_bytes() const;

 private:
  void Recycle(Block* block) override;

  const Device device_;
  cudaMemPool_t pool_ = nullptr;
  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Block>> spare_records_;
  int64_t used_bytes_ = 0;
  int64_t high_water_bytes_ = 0;
};

}  // namespace dtensor::cuda
