#pragma once

#include <cstddef>
#include <cstdint>

// Copies by the processor's string instruction, which overwrites whole cache lines without fetching
// them first. That matters where another core has just read those lines. memcpy won't do, since
// whether it uses the instruction depends on the size and on the C library's version.
namespace dtensor::cpu {

// Less than this doesn't make up for the instruction's start.
inline constexpr int64_t kShortestStringCopy = 2048;

// Whether this processor's is fast. CopyString is right either way.
bool HasFastStringCopy();

// False where the destination is so little ahead of the source, within a page, that the
// instruction slows down.
inline bool SuitsStringCopy(const std::byte* to, const std::byte* from) {
  const uintptr_t ahead =
      (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  return ahead == 0 || ahead >= 64;
}

// The two sides must not overlap.
void CopyString(std::byte* to, const std::byte* from, int64_t bytes);

}  // namespace dtensor::cpu
