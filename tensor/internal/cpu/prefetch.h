#pragma once

#include <cstdint>

#include "dtensor/tensor/internal/cpu/row_kernels.h"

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

// How far ahead to prefetch one source of long rows, so as to step over the gaps between them. A
// row has two stretches, each with one distance, which keeps the choice out of the inner loop.
class Lookahead {
 public:
  static constexpr int kStretches = 2;

  Lookahead(const Rows& rows, int source) {
    const int64_t bytes = rows.length * SizeOf(rows.dtype);
    ends_[0] = ends_[1] = bytes;
    if (!IsWorthPrefetching(rows)) return;
    const int64_t gap = rows.count > 1 ? rows.source_strides[source] - bytes : 0;
    distances_[0] = kPrefetchDistance + kPrefetchDistance / bytes * gap;
    distances_[1] = distances_[0] + gap;
    ends_[0] = bytes - kPrefetchDistance % bytes;
  }

  // In bytes. The ends are the same for all sources.
  int64_t end(int stretch) const { return ends_[stretch]; }
  int64_t distance(int stretch) const { return distances_[stretch]; }

 private:
  int64_t ends_[kStretches];
  int64_t distances_[kStretches] = {};
};

inline int64_t BytesToLineEnd(const void* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kCacheLine);
}

}  // namespace dtensor::cpu
