#include "dtensor/tensor/internal/math/cpu_kernels.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "dtensor/base/mix.h"
#include "dtensor/tensor/internal/math/fused_attention.h"
#include "dtensor/tensor/internal/math/row.h"

#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "dtensor/tensor/internal/math/cpu_kernels.cc"
#include <hwy/foreach_target.h>  // Includes this file once per target.

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#define DT_KERNEL HWY_INLINE
#define DT_STEP HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace dtensor::math::HWY_NAMESPACE {
namespace {

#include "dtensor/tensor/internal/math/cpu_lanes-inl.h"
// The lanes come first.
#include "dtensor/tensor/internal/math/bodies-inl.h"
#include "dtensor/tensor/internal/math/cpu_product-inl.h"
#include "dtensor/tensor/internal/math/cpu_tiles-inl.h"
// It multiplies those tiles.
#include "dtensor/tensor/internal/math/cpu_attention-inl.h"

template <Body kBody>
void RunBody(const Launch& launch, int64_t first, int64_t end) {
  for (int64_t number = first; number < end; ++number) kBody(Task(launch, number));
}

template <size_t... kKernels>
constexpr auto RunnersOf(std::index_sequence<kKernels...> /*kernels*/) {
  return std::array{RunBody<kBodies[kKernels]>...};
}

void RunTasks(const Launch& launch, int64_t first, int64_t end) {
  static constexpr auto kRunners = RunnersOf(std::make_index_sequence<kSharedKernels>());
  kRunners[static_cast<int>(launch.kernel)](launch, first, end);
}

}  // namespace
}  // namespace dtensor::math::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dtensor::math {

HWY_EXPORT(RunTasks);
HWY_EXPORT(MultiplyColumns);
HWY_EXPORT(RunAttention);

int64_t ScratchFor(const FusedAttention& task, bool is_backward) {
  return HWY_DYNAMIC_DISPATCH(RunAttention)(task, is_backward, nullptr);
}
void RunForward(const FusedAttention& task, float* scratch) {
  HWY_DYNAMIC_DISPATCH(RunAttention)(task, /*is_backward=*/false, scratch);
}
void RunBackward(const FusedAttention& task, float* scratch) {
  HWY_DYNAMIC_DISPATCH(RunAttention)(task, /*is_backward=*/true, scratch);
}

void RunOnCpu(const ThinProduct& product, int64_t first, int64_t end) {
  HWY_DYNAMIC_DISPATCH(MultiplyColumns)(product, first, end);
}

void RunOnCpu(const Launch& launch, int64_t first, int64_t end) {
  HWY_DYNAMIC_DISPATCH(RunTasks)(launch, first, end);
}

}  // namespace dtensor::math
#endif
