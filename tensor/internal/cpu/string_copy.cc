#include "dtensor/tensor/internal/cpu/string_copy.h"

#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace dtensor::cpu {

bool HasFastStringCopy() {
#if defined(__x86_64__)
  // ERMS, which Intel has had since Ivy Bridge, and AMD since Zen 3.
  static const bool has_erms = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (ebx & 1u << 9) != 0;
  }();
  return has_erms;
#else
  return false;
#endif
}

void CopyString(std::byte* to, const std::byte* from, int64_t bytes) {
// Sanitizers don't see into assembly.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
#else
  std::memcpy(to, from, bytes);
#endif
}

}  // namespace dtensor::cpu
