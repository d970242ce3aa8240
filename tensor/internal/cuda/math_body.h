#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstddef>

#include "dtensor/base/mix.h"
#include "dtensor/tensor/internal/cuda/math_variants.h"
#include "dtensor/tensor/internal/math/row.h"

// The maths kernels on a GPU. A group of up to a warp's threads takes a row, and each thread 1, 8
// or 16 neighbouring elements at a time, so the bodies are compiled once for each of those widths.
// On the host, testing/gpu/warp.h stands in for what only nvcc compiles.
namespace dtensor::math::warp {

#if defined(__CUDACC__)
#define DT_KERNEL __device__ __forceinline__
#else
#define DT_KERNEL inline
#endif
#define DT_STEP

#if defined(__CUDACC__)
DT_KERNEL int Thread() { return threadIdx.x; }
DT_KERNEL int GroupThreads() { return blockDim.x; }

// Every thread of a group that is a whole warp calls it, and gets the same result.
template <typename T, typename Combine>
DT_KERNEL T GroupFold(T value, Combine combine) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  return value;
}

// Never fused with a sum. nvcc would choose that anew in each variant, and an element's bits would
// then depend on the layout that it is in.
DT_KERNEL float Product(float a, float b) { return __fmul_rn(a, b); }

// The host sees no later write of this thread before the earlier ones.
DT_KERNEL void PublishToHost() { __threadfence_system(); }

DT_KERNEL uint4 LoadVector(const std::byte& from) { return reinterpret_cast<const uint4&>(from); }
// nvcc cuts an assignment of floats into four stores.
DT_KERNEL void StoreVector(std::byte& to, uint4 value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(&to)),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}
#endif

namespace by1 {
constexpr int kWidth = 1;
#include "dtensor/tensor/internal/cuda/lanes-inl.h"
}  // namespace by1

namespace by8 {
constexpr int kWidth = 8;
#include "dtensor/tensor/internal/cuda/lanes-inl.h"
}  // namespace by8

namespace by16 {
constexpr int kWidth = 16;
#include "dtensor/tensor/internal/cuda/lanes-inl.h"
}  // namespace by16

#include "dtensor/tensor/internal/cuda/gpu_bodies-inl.h"

template <size_t kIndex>
constexpr Body BodyOfVariant() {
  constexpr cuda::MathVariant kVariant = cuda::kMathVariants.variants[kIndex];
  if constexpr (static_cast<int>(kVariant.kernel) >= kSharedKernels) {
    return kGpuBodies[static_cast<int>(kVariant.kernel) - kSharedKernels];
  } else if constexpr (kVariant.width == 1) {
    return by1::BodyOf<kVariant.kernel, kVariant.function>();
  } else if constexpr (kVariant.width == 8) {
    return by8::BodyOf<kVariant.kernel, kVariant.function>();
  } else {
    return by16::BodyOf<kVariant.kernel, kVariant.function>();
  }
}

// `launches` are in the order of their first tasks.
DT_KERNEL const Launch& LaunchOfTask(const Launch* launches, int count, int64_t task) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (launches[middle].first_task <= task ? low : high) = middle;
  }
  return launches[low];
}

#undef DT_KERNEL
#undef DT_STEP

}  // namespace dtensor::math::warp
