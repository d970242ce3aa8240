#pragma once

#include <cstddef>
#include <vector>

namespace dtensor {

void* TakePooledBlock(size_t bytes);
void ReturnPooledBlock(void* block, size_t bytes);

template <typename T>
struct PooledBlocks {
  using value_type = T;

  PooledBlocks() = default;
  template <typename Other>
  explicit PooledBlocks(const PooledBlocks<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(TakePooledBlock(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { ReturnPooledBlock(block, count * sizeof(T)); }
  friend bool operator==(const PooledBlocks&, const PooledBlocks&) = default;
};

// For a table with an entry for each rank. malloc gives such memory back to the system, and
// faulting it in again takes as long as filling it.
template <typename T>
using PooledVector = std::vector<T, PooledBlocks<T>>;

}  // namespace dtensor
