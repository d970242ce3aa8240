#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace dtensor::models {

// One thread's buffers. They are taken and given back in stack order from one block, so the same
// few pages are used again and again, and stay in the cache.
class Workspace {
 public:
  // Pages that are never used cost nothing.
  explicit Workspace(int64_t capacity)
      : block_(std::make_unique_for_overwrite<std::byte[]>(capacity)), capacity_(capacity) {}

  // For a block of many megabytes that will be filled, whose page faults would outlast the filling.
  void PreferHugePages() const {
    constexpr size_t kHugePageBytes = 2 << 20;
    void* first = block_.get();
    if (size_t left = capacity_; std::align(kHugePageBytes, kHugePageBytes, first, left) != nullptr)
      madvise(first, left / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  }

  // Aligned for any dtype. It comes from the heap if the block is full.
  class Buffer {
   public:
    Buffer(Workspace& workspace, int64_t bytes) : workspace_(workspace), mark_(workspace.used_) {
      if (bytes <= workspace.capacity_ - mark_) {
        data_ = workspace.block_.get() + mark_;
        workspace.used_ += (bytes + 63) / 64 * 64;
      } else {
        own_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
        data_ = own_.get();
      }
    }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { workspace_.used_ = mark_; }

    std::byte* data() const { return data_; }

   private:
    Workspace& workspace_;
    const int64_t mark_;
    std::unique_ptr<std::byte[]> own_;
    std::byte* data_;
  };

 private:
  const std::unique_ptr<std::byte[]> block_;
  const int64_t capacity_;
  int64_t used_ = 0;
};

}  // namespace dtensor::models
