#include "dtensor/sync/internal/changes.h"

#include <bit>
#include <cstring>

#include "dtensor/sync/internal/encoding.h"

namespace dtensor::sync {
namespace {

constexpr int64_t kLongestGap = 255;
constexpr int64_t kGroup = 64;

// A bit for each element that differs. The fixed count lets the compiler vectorise it.
template <typename Bits>
uint64_t DifferencesIn(const Bits* before, const Bits* after) {
  uint8_t differs[kGroup];
  for (int64_t i = 0; i < kGroup; ++i) differs[i] = before[i] != after[i];
  uint64_t mask = 0;
  for (int64_t i = 0; i < kGroup; i += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, differs + i, sizeof(eight));
    // The product has the low bit of each byte in its top byte.
    mask |= eight * 0x0102040810204080 >> 56 << i;
  }
  return mask;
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
    std::memcpy(values + at++, changes.data(), sizeof(Bits));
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
