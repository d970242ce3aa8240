#include "dtensor/tensor/internal/pool_allocator.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace dtensor {
namespace {

struct SizeClass {
  int index;
  int64_t capacity;
};

SizeClass ClassOf(int64_t bytes) {
  const auto last_byte = static_cast<uint64_t>(std::max<int64_t>(bytes, 1) - 1);
  const int shift = std::max<int>(std::bit_width(last_byte), 10) - 4;
  const auto steps = static_cast<int64_t>(last_byte >> shift);
  return {8 * (shift - 6) + static_cast<int>(steps), (steps + 1) << shift};
}

// Lets AddressSanitizer see overruns and uses after free inside the pool.
void ExposeOnly([[maybe_unused]] const Allocator::Block& block, [[maybe_unused]] int64_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
  ASAN_POISON_MEMORY_REGION(block.data, block.capacity);
  ASAN_UNPOISON_MEMORY_REGION(block.data, bytes);
#endif
}

}  // namespace

PoolAllocator::PoolAllocator(std::unique_ptr<MemorySource> source, int64_t idle_limit)
    : source_(std::move(source)), idle_limit_(idle_limit) {}

PoolAllocator::~PoolAllocator() { TrimIdleTo(0); }

absl::StatusOr<Storage> PoolAllocator::Allocate(int64_t bytes) {
  if (bytes > int64_t{1} << 60) {
    return absl::ResourceExhaustedError("out of memory: can't allocate " + FormatBytes(bytes));
  }
  if (is_retired_) return HeapAllocator().Allocate(bytes);
  const SizeClass size = ClassOf(bytes);
  const std::lock_guard lock(mutex_);
  Block* block = nullptr;
  if (std::vector<Block*>& idle = idle_[size.index]; !idle.empty()) {
    block = idle.back();
    idle.pop_back();
    idle_bytes_ -= size.capacity;
  } else {
    absl::StatusOr<std::byte*> data = source_->Acquire(size.capacity);
    if (!data.ok()) {
      TrimIdleTo(0);
      DT_ASSIGN_OR_RETURN(data, source_->Acquire(size.capacity));
    }
    block = new Block{.data = *data, .capacity = size.capacity};
  }
  if (bytes > block->touched) {
    touched_bytes_ += bytes - std::exchange(block->touched, bytes);
    high_water_bytes_ = std::max(high_water_bytes_, touched_bytes_);
  }
  ExposeOnly(*block, bytes);
  block->allocator = shared_from_this();
  return Storage(block);
}

void PoolAllocator::Retire() {
  is_retired_ = true;
  const std::lock_guard lock(mutex_);
  idle_limit_ = 0;
  TrimIdleTo(0);
}

int64_t PoolAllocator::high_water_bytes() const {
  const std::lock_guard lock(mutex_);
  return high_water_bytes_;
}

void PoolAllocator::Recycle(Block* block) {
  const std::lock_guard lock(mutex_);
  ExposeOnly(*block, 0);
  // The newest block is the likeliest to be wanted again, so older ones make room for it.
  if (block->capacity <= idle_limit_) TrimIdleTo(idle_limit_ - block->capacity);
  idle_[ClassOf(block->capacity).index].push_back(block);
  idle_bytes_ += block->capacity;
  TrimIdleTo(idle_limit_);
}

void PoolAllocator::TrimIdleTo(int64_t bytes) {
  for (int index = kClassCount - 1; idle_bytes_ > bytes; --index) {
    for (std::vector<Block*>& idle = idle_[index]; !idle.empty() && idle_bytes_ > bytes;) {
      const std::unique_ptr<Block> block(idle.back());
      idle.pop_back();
      idle_bytes_ -= block->capacity;
      touched_bytes_ -= block->touched;
      ExposeOnly(*block, block->capacity);
      source_->Release(block->data, block->capacity);
    }
  }
}

}  // namespace dtensor
