#include "dtensor/sync/internal/changes.h"

#include <hwy/highway.h>

#include <bit>
#include <cstring>

#include "dtensor/sync/internal/encoding.h"
#include "dtensor/tensor/internal/cpu/prefetch.h"

namespace dtensor::sync {
namespace {

constexpr int64_t kLongestGap = 255;
constexpr int64_t kGroup = 64;

// A bit for each element that differs. Memory is the limit, so the baseline's vectors do.
template <typename Bits>
uint64_t DifferencesIn(const Bits* before, const Bits* after) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr int64_t kAhead = 1024;
  constexpr hn::FixedTag<Bits, 16 / sizeof(Bits)> kVector;
  uint64_t equal = 0;
  HWY_UNROLL(16)
  for (size_t at = 0; at < kGroup; at += hn::MaxLanes(kVector)) {
    if (at * sizeof(Bits) % cpu::kCacheLine == 0) {
      cpu::PrefetchAhead(before + at, kAhead);
      cpu::PrefetchAhead(after + at, kAhead);
    }
    equal |= hn::BitsFromMask(
                 kVector, hn::Eq(hn::LoadU(kVector, before + at), hn::LoadU(kVector, after + at)))
             << at;
  }
  return ~equal;
}

template <typename Bits>
bool EncodeAs(const Bits* before, const Bits* after, int64_t count, std::string& changes) {
  const int64_t limit = count * int64_t{sizeof(Bits)} / 2;
  // It only grows, so that it isn't cleared for each array.
  thread_local std::string buffer;
  buffer.resize(
      std::max<size_t>(buffer.size(), limit + count / kLongestGap + kGroup * (1 + sizeof(Bits))));
  char* const start = buffer.data();
  char* out = start;
  for (int64_t first = 0, next = 0; first < count; first += kGroup) {
    uint64_t mask = 0;
    if (count - first >= kGroup) {
      mask = DifferencesIn(before + first, after + first);
    } else {
      for (int64_t i = first; i < count; ++i)
        mask |= uint64_t{before[i] != after[i]} << (i - first);
    }
    for (; mask != 0; mask &= mask - 1) {
      const int64_t at = first + std::countr_zero(mask);
      for (; at - next >= kLongestGap; next += kLongestGap) *out++ = static_cast<char>(kLongestGap);
      *out = static_cast<char>(at - next);
      std::memcpy(out + 1, after + at, sizeof(Bits));
      out += 1 + sizeof(Bits);
      next = at + 1;
    }
    if (out - start > limit) return false;
  }
  changes.assign(start, out);
  return true;
}

template <typename Bits>
void ApplyAs(std::string_view changes, Bits* values, int64_t count) {
  for (int64_t at = 0; !changes.empty();) {
    const auto gap = static_cast<uint8_t>(changes.front());
    changes.remove_prefix(1);
    at += gap;
    if (gap == kLongestGap) continue;
    Decoder::Expect(at < count && changes.size() >= sizeof(Bits));
    cpu::PrefetchAhead(values + at, cpu::kPrefetchDistance);
    std::memcpy(values + at++, &changes.front(), sizeof(Bits));
    changes.remove_prefix(sizeof(Bits));
  }
}

template <typename Work>
auto WithBitsOf(int64_t element_bytes, Work work) {
  return element_bytes == 1   ? work(uint8_t{})
         : element_bytes == 2 ? work(uint16_t{})
         : element_bytes == 4 ? work(uint32_t{})
                              : work(uint64_t{});
}

}  // namespace

bool EncodeChanges(const std::byte* before, const std::byte* after, int64_t count,
                   int64_t element_bytes, std::string& changes) {
  return WithBitsOf(element_bytes, [&]<typename Bits>(Bits) {
    return EncodeAs(reinterpret_cast<const Bits*>(before), reinterpret_cast<const Bits*>(after),
                    count, changes);
  });
}

void ApplyChanges(std::string_view changes, std::byte* values, int64_t count,
                  int64_t element_bytes) {
  WithBitsOf(element_bytes, [&]<typename Bits>(Bits) {
    ApplyAs(changes, reinterpret_cast<Bits*>(values), count);
  });
}

}  // namespace dtensor::sync
