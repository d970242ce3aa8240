#include "dtensor/tensor/allocator.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/internal/gpu.h"
#include "dtensor/tensor/internal/pool_allocator.h"

namespace dtensor {
namespace {

class Heap final : public MemorySource {
 public:
  absl::StatusOr<std::byte*> Acquire(int64_t bytes) override {
    // The kernel may promise memory that it doesn't have, and kill us when we touch it.
    void* data = bytes / 2 > PhysicalMemoryBytes() ? nullptr
                                                   : std::aligned_alloc(AlignmentFor(bytes), bytes);
    if (data != nullptr) return static_cast<std::byte*>(data);
    return absl::ResourceExhaustedError(
        absl::StrCat("out of memory: can't allocate ", FormatBytes(bytes)));
  }
  void Release(std::byte* data, int64_t /*bytes*/) override { std::free(data); }
};

PoolAllocator& HeapPool() {
  static constexpr int64_t kIdleLimit = int64_t{256} << 20;
  // Never destroyed, because static tensors may outlive it.
  static const auto* const pool = [] {
    // A forked rank must not inherit the lock from a thread that it doesn't inherit.
    const auto unlock = [] { HeapPool().mutex().unlock(); };
    pthread_atfork([] { HeapPool().mutex().lock(); }, unlock, unlock);
    return new auto(std::make_shared<PoolAllocator>(std::make_unique<Heap>(), kIdleLimit));
  }();
  return **pool;
}

}  // namespace

int64_t PhysicalMemoryBytes() {
  static const int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return bytes;
}

Allocator& HeapAllocator() { return HeapPool(); }

Storage Storage::Borrow(void* data, Device device, std::function<void()> release) {
  return Storage(new Allocator::Block{
      .data = static_cast<std::byte*>(data), .device = device, .release = std::move(release)});
}

void Storage::Free() {
  block_->dropped_end.store(0, std::memory_order_relaxed);
  if (block_->other_uses != nullptr) Gpu::Of(block_->device).OrderRelease(*block_);
  if (const std::shared_ptr<Allocator> allocator = std::move(block_->allocator)) {
    return allocator->Recycle(block_);
  }
  if (block_->release) block_->release();
  delete block_;
}

}  // namespace dtensor
