#include "dtensor/tensor/internal/cpu/string_copy.h"

#include <cstring>

namespace dtensor::cpu {

bool HasFastStringCopy() {
#if defined(__x86_64__)
  // On some processors from before AVX-512, such as Zen 3, vector stores are faster.
  return __builtin_cpu_supports("avx512f");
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
