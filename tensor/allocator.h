#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "dtensor/tensor/device.h"
#include "dtensor/tensor/stream.h"

#pragma GCC visibility push(default)

// From <cuda_runtime.h>.
struct CUevent_st;

namespace dtensor {

class Storage;

// The size of this machine's memory.
int64_t PhysicalMemoryBytes();

// A source of tensor memory. Thread-safe, and always owned by a shared_ptr: every block that is in
// use keeps its allocator alive.
class Allocator : public std::enable_shared_from_this<Allocator> {
 public:
  // Internal. The record of one allocation. Pools reuse it with its memory, so that they allocate
  // nothing.
  struct Block {
    std::byte* data = nullptr;
    int64_t capacity = 0;
    // The most that was ever asked of it. The rest has never been touched.
    int64_t touched = 0;
    Device device;
    std::atomic<int64_t> references = 0;
    std::atomic<uint32_t> version = 0;
    // The addresses to which values were copied that say Tensor::drops_gradient.
    std::atomic<int64_t> dropped_begin = 0;
    std::atomic<int64_t> dropped_end = 0;
    // A block in use has an allocator, or else is someone else's memory and may have `release`.
    std::shared_ptr<Allocator> allocator;
    std::function<void()> release;
    // On a GPU: the stream in whose order its owner reuses it, if that is known, and an event after
    // its uses on other streams.
    std::optional<CudaStream> stream;
    CUevent_st* other_uses = nullptr;
  };

  static constexpr int64_t kAlignment = 64;

  virtual ~Allocator() = default;

  virtual Device device() const { return Device::Cpu(); }
  // The memory is aligned to kAlignment, and not initialised.
  virtual absl::StatusOr<Storage> Allocate(int64_t bytes) = 0;

 private:
  friend class Storage;
  // Takes back a block that nothing refers to any more.
  virtual void Recycle(Block* block) = 0;
};

// A pool of this process's private CPU memory.
Allocator& HeapAllocator();

// The heap, or a GPU's pool, which allocates and frees in the order of the current stream. Throws
// Error if there is no such GPU.
Allocator& AllocatorOf(Device device);

// The GPUs that this process can use: 0 with no driver, or in a build without CUDA.
int GpuCount();

// Shared ownership of one block of memory.
class Storage {
 public:
  Storage() = default;
  explicit Storage(Allocator::Block* block) : block_(block) { Retain(); }
  // Refers to the caller's memory. `release`, if given, runs when the last reference goes.
  static Storage Borrow(void* data, Device device, std::function<void()> release);

  Storage(const Storage& other) : block_(other.block_) { Retain(); }
  Storage(Storage&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Storage& operator=(Storage other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Storage() {  // NOLINT(bugprone-exception-escape): a block's GPU is open already.
    if (block_ != nullptr && block_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      Free();
    }
  }

  explicit operator bool() const { return block_ != nullptr; }
  std::byte* data() const { return block_ != nullptr ? block_->data : nullptr; }
  Device device() const { return block_ != nullptr ? block_->device : Device::Cpu(); }
  // Null for borrowed memory.
  Allocator* allocator() const { return block_ != nullptr ? block_->allocator.get() : nullptr; }
  // Changes whenever MarkWritten is called.
  uint32_t version() const {
    return block_ != nullptr ? block_->version.load(std::memory_order_relaxed) : 0;
  }
  void MarkWritten() const {
    if (block_ != nullptr) block_->version.store(version() + 1, std::memory_order_relaxed);
  }
  // Whether nothing else refers to it, nor can.
  bool is_unique() const {
    return allocator() != nullptr && block_->references.load(std::memory_order_acquire) == 1;
  }
  // Internal.
  Allocator::Block* block() const { return block_; }

 private:
  void Retain() {
    if (block_ != nullptr) block_->references.fetch_add(1, std::memory_order_relaxed);
  }
  void Free();

  Allocator::Block* block_ = nullptr;
};

}  // namespace dtensor

#pragma GCC visibility pop
