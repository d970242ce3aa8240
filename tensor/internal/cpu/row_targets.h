#pragma once

// The row kernels wait on memory, so AVX-512, AVX2 and the baseline are all that is worth
// compiling.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
