#pragma once

namespace dtensor {

// Tells the core that this thread is spinning.
inline void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace dtensor
