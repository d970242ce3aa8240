#pragma once

#include <cstdint>

#include "dtensor/tensor/cpu/row_kernels.h"

// What the row kernels know of the cache.
namespace dtensor::cpu {

inline constexpr int64_t kCacheLine = 64;
// The hardware's own prefetching stops at the end of each page.
inline constexpr int64_t kPrefetchDistance = 2048;

// It may point past the tensor, which a prefetch ignores.
[[gnu::always_inline]] inline void PrefetchAhead(const void* address, int64_t distance) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + distance;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));  // NOLINT(performance-no-int-to-ptr)
}

// Beyond a small tensor may lie one that another core is writing.
inline bool IsWorthPrefetching(const Rows& rows) {
  return rows.is_part_of_more ||
         rows.count * rows.length * SizeOf(rows.dtype) > 2 * kPrefetchDistance;
}

// Prefetches one source of long rows, and steps over the gaps between them.
class Lookahead {
 public:
  Lookahead(const Rows& rows, int source) {
    if (!IsWorthPrefetching(rows)) return;
    const int64_t bytes = rows.length * SizeOf(rows.dtype);
    gap_ = rows.count > 1 ? rows.source_strides[source] - bytes : 0;
    distance_ = kPrefetchDistance + kPrefetchDistance / bytes * gap_;
    turn_ = bytes - kPrefetchDistance % bytes;
  }

  // `at` is in bytes.
  [[gnu::always_inline]] void From(const void* row, int64_t at) const {
    PrefetchAhead(row, at + distance_ + (at >= turn_ ? gap_ : 0));
  }

 private:
  int64_t gap_ = 0;
  int64_t distance_ = 0;
  int64_t turn_ = 0;
};

inline int64_t BytesToLineEnd(const void* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kCacheLine);
}

}  // namespace dtensor::cpu
