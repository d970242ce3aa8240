#include "dtensor/placement/internal/pooled_vector.h"

#include <atomic>
#include <bit>

namespace dtensor {
namespace {

constexpr size_t kSmallestPooled = 32 << 10, kMostIdleBytes = 32 << 20;

// By the logarithm of their size. There is no lock for a fork to inherit.
std::atomic<void*> idle_blocks[std::bit_width(kMostIdleBytes)][16];
std::atomic<size_t> idle_bytes;

bool IsPooled(size_t bytes) { return bytes >= kSmallestPooled && bytes <= kMostIdleBytes; }

}  // namespace

void* TakePooledBlock(size_t bytes) {
  if (!IsPooled(bytes)) return ::operator new(bytes);
  bytes = std::bit_ceil(bytes);
  for (std::atomic<void*>& slot : idle_blocks[std::countr_zero(bytes)]) {
    if (void* block = slot.exchange(nullptr)) {
      idle_bytes -= bytes;
      return block;
    }
  }
  return ::operator new(bytes);
}

void ReturnPooledBlock(void* block, size_t bytes) {
  if (!IsPooled(bytes)) return ::operator delete(block);
  bytes = std::bit_ceil(bytes);
  if (idle_bytes.fetch_add(bytes) + bytes <= kMostIdleBytes) {
    for (std::atomic<void*>& slot : idle_blocks[std::countr_zero(bytes)]) {
      if (void* empty = nullptr; slot.compare_exchange_strong(empty, block)) return;
    }
  }
  idle_bytes -= bytes;
  ::operator delete(block);
}

}  // namespace dtensor
