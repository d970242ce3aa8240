#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "dtensor/tensor/allocator.h"

namespace dtensor {

// Where a pool gets its memory. Sizes are multiples of Allocator::kAlignment, and calls are made
// one at a time.
class MemorySource {
 public:
  // A copy is up to a third slower if its two sides start at different places in a page.
  static int64_t AlignmentFor(int64_t bytes) {
    return bytes >= 32 << 10 ? 4096 : Allocator::kAlignment;
  }

  virtual ~MemorySource() = default;
  virtual absl::StatusOr<std::byte*> Acquire(int64_t bytes) = 0;
  virtual void Release(std::byte* data, int64_t bytes) = 0;
};

// Keeps freed blocks for reuse, because faulting in fresh pages costs more than copying to them.
// Sizes round up to one of eight classes per doubling; the slack is never touched, so it takes
// address space but no memory.
class PoolAllocator final : public Allocator {
 public:
  // At most `idle_limit` bytes of freed blocks are kept.
  PoolAllocator(std::unique_ptr<MemorySource> source, int64_t idle_limit);
  ~PoolAllocator() override;

  absl::StatusOr<Storage> Allocate(int64_t bytes) override;

  // From now on, new memory comes from the heap, and freed blocks go back to the source.
  void Retire();

  // The most memory that its blocks, in use and idle together, have ever taken.
  int64_t high_water_bytes() const;
  std::mutex& mutex() const { return mutex_; }

 private:
  static constexpr int kClassCount = 8 * 64;

  void Recycle(Block* block) override;
  void TrimIdleTo(int64_t bytes);

  const std::unique_ptr<MemorySource> source_;
  std::atomic<bool> is_retired_ = false;
  mutable std::mutex mutex_;
  int64_t idle_limit_;
  std::array<std::vector<Block*>, kClassCount> idle_;
  int64_t idle_bytes_ = 0;
  int64_t touched_bytes_ = 0;
  int64_t high_water_bytes_ = 0;
};

}  // namespace dtensor
