// CopyRows, for each instruction set.

#include <cstring>

#include "dtensor/tensor/internal/cpu/prefetch.h"
#include "dtensor/tensor/internal/cpu/row_kernels.h"
#include "dtensor/tensor/internal/cpu/row_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "dtensor/tensor/internal/cpu/copy_rows.cc"
#include <hwy/foreach_target.h>  // Includes this file once per target.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dtensor::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// From here on memcpy wins: a string instruction overwrites lines without fetching them first.
constexpr int64_t kShortestLibraryCopy = 128 << 10;

// Rows of kBytes, or with kIsLonger of up to twice that, as two copies that overlap.
template <int64_t kBytes, bool kIsLonger>
void CopyShortRows(const Rows& rows, int64_t bytes) {
  std::byte* to = rows.destination;
  const std::byte* from = rows.sources[0];
  const int64_t to_stride = rows.destination_stride;
  const int64_t from_stride = rows.source_strides[0];
  const int64_t count = rows.count;
  const int64_t ahead = IsWorthPrefetching(rows) ? kPrefetchDistance : 0;
  if (!kIsLonger && from_stride == 0 && to_stride == kBytes) {
    // A fill. With the value in a register and a constant stride, the compiler vectorises it.
    std::byte value[kBytes];
    std::memcpy(value, from, kBytes);
    for (int64_t row = 0; row < count; ++row) std::memcpy(to + row * kBytes, value, kBytes);
    return;
  }
  for (int64_t row = 0; row < count; ++row) {
    std::byte* row_to = to + row * to_stride;
    const std::byte* row_from = from + row * from_stride;
    if constexpr (kBytes >= 8) {
      PrefetchAhead(row_from, ahead);
      PrefetchAhead(row_to, ahead);
    }
    std::memcpy(row_to, row_from, kBytes);
    if constexpr (kIsLonger)
      std::memcpy(row_to + bytes - kBytes, row_from + bytes - kBytes, kBytes);
  }
}

// For rows of up to twice kBytes.
template <int64_t kBytes>
void CopyAnyShortRows(const Rows& rows, int64_t bytes) {
  if (bytes == kBytes) return CopyShortRows<kBytes, false>(rows, bytes);
  if constexpr (kBytes > 1) {
    bytes > kBytes ? CopyShortRows<kBytes, true>(rows, bytes)
                   : CopyAnyShortRows<kBytes / 2>(rows, bytes);
  }
}

// Whole lines go to aligned addresses, and one unaligned line at each end covers the rest.
template <bool kStream>
HWY_INLINE void CopyLongRow(uint8_t* to, const uint8_t* from, int64_t bytes,
                            const Lookahead& ahead) {
  const hn::CappedTag<uint8_t, kCacheLine> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t at = BytesToLineEnd(to);
  if (at != 0) std::memcpy(to, from, kStream ? at : kCacheLine);
  for (int stretch = 0; stretch < Lookahead::kStretches; ++stretch) {
    const int64_t last = ahead.end(stretch) - kCacheLine, distance = ahead.distance(stretch);
    for (; at <= last; at += kCacheLine) {
      PrefetchAhead(from + at, distance);
      for (int64_t lane = 0; lane < kCacheLine; lane += lanes) {
        if constexpr (kStream) {
          hn::Stream(hn::LoadU(d, from + at + lane), d, to + at + lane);
        } else {
          hn::Store(hn::LoadU(d, from + at + lane), d, to + at + lane);
        }
      }
    }
  }
  if (at == bytes) return;
  if constexpr (!kStream) at = bytes - kCacheLine;
  std::memcpy(to + at, from + at, kStream ? bytes - at : kCacheLine);
}

void CopyRowsImpl(const Rows& rows) {
  const int64_t bytes = rows.length * SizeOf(rows.dtype);
  if (bytes < 2 * kCacheLine) return CopyAnyShortRows<kCacheLine>(rows, bytes);
  const Lookahead ahead(rows, 0);
  for (int64_t row = 0; row < rows.count; ++row) {
    auto* to = reinterpret_cast<uint8_t*>(rows.destination + row * rows.destination_stride);
    const auto* from =
        reinterpret_cast<const uint8_t*>(rows.sources[0] + row * rows.source_strides[0]);
    if (rows.stream && bytes >= kShortestStreamedRow) {
      CopyLongRow<true>(to, from, bytes, ahead);
    } else if (bytes >= kShortestLibraryCopy) {
      std::memcpy(to, from, bytes);
    } else {
      CopyLongRow<false>(to, from, bytes, ahead);
    }
  }
}

}  // namespace
}  // namespace dtensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dtensor::cpu {

HWY_EXPORT(CopyRowsImpl);

void CopyRows(const Rows& rows) { HWY_DYNAMIC_DISPATCH(CopyRowsImpl)(rows); }

void FinishStreaming() { hwy::FlushStream(); }

}  // namespace dtensor::cpu
#endif
