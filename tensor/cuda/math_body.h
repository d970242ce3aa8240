#pragma once

#include <cmath>

#include "dtensor/tensor/math/row.h"
#include "dtensor/tensor/mix.h"

// What math/bodies-inl.h needs, on a GPU: a warp takes a row, and each of its threads has one lane.
// On the host, testing/gpu/warp.h stands in for what only nvcc compiles.
namespace dtensor::math::warp {

#define DT_KERNEL DT_HOST_DEVICE

using Reals = float;
using Stream = Row;
using Float8Stream = Row;

inline constexpr int kWarpThreads = 32;

#ifdef __CUDACC__
constexpr int kTeamThreads = kWarpThreads;

DT_KERNEL int Thread() {
#ifdef __CUDA_ARCH__
  return threadIdx.x % kWarpThreads;
#else
  return 0;
#endif
}

// Every thread of the team calls it, and gets the same result.
template <typename T, typename Combine>
DT_KERNEL T TeamFold(T value, [[maybe_unused]] Combine combine) {
#ifdef __CUDA_ARCH__
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
#endif
  return value;
}

DT_KERNEL float AsComputed(float value) { return value; }
#endif

DT_KERNEL bool IsNan(float a) { return a != a; }  // NOLINT(misc-redundant-expression)
DT_KERNEL float Select(bool mask, float a, float b) { return mask ? a : b; }
DT_KERNEL float Abs(float a) { return fabsf(a); }
DT_KERNEL float Sqrt(float a) { return sqrtf(a); }
DT_KERNEL float Exp(float a) { return expf(a); }
DT_KERNEL float Log(float a) { return logf(a); }
DT_KERNEL float Sin(float a) { return sinf(a); }
DT_KERNEL float Cos(float a) { return cosf(a); }
DT_KERNEL float Tanh(float a) { return tanhf(a); }
DT_KERNEL float Pow(float a, float b) { return powf(a, b); }

DT_KERNEL float LargerMagnitude(float total, float x) {
  return total > Abs(x) || IsNan(total) ? total : Abs(x);
}

DT_KERNEL float TeamSum(float value) {
  return TeamFold(value, [](float a, float b) { return a + b; });
}
DT_KERNEL float TeamMax(float value) {
  return TeamFold(value, [](float a, float b) { return a > b || IsNan(a) ? a : b; });
}

class Lanes {
 public:
  DT_KERNEL explicit Lanes(int64_t end, int64_t begin = 0) : at_(begin + Thread()), end_(end) {}

  DT_KERNEL explicit operator bool() const { return at_ < end_; }
  DT_KERNEL void operator++() { at_ += kTeamThreads; }

  DT_KERNEL float Load(const Row& row) const { return row.Real(at_); }
  DT_KERNEL void Store(const Row& row, float value) const { row.SetReal(at_, AsComputed(value)); }
  DT_KERNEL void StoreSaturated(const Row& row, float value) const {
    const float largest = row.element == Element::kE4M3 ? 448 : 57344;
    if (!IsNan(value)) return Store(row, fminf(fmaxf(value, -largest), largest));
    // A GPU's multiplication drops a NaN's sign.
    row.At<uint8_t>(at_) = 0x7f;
  }
  DT_KERNEL float Or(float value, float /*fill*/) const { return value; }
  DT_KERNEL bool Is(int64_t index) const { return at_ == index; }

 private:
  int64_t at_;
  const int64_t end_;
};

#define DT_STEP

template <typename Step>
DT_KERNEL void ForEachLanes(const Stream& row, int64_t length, Step step) {
  for (Lanes at(length); at; ++at) step(at, row);
}

#include "dtensor/tensor/math/bodies-inl.h"

#undef DT_KERNEL
#undef DT_STEP

}  // namespace dtensor::math::warp
