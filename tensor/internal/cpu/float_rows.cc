#include "dtensor/tensor/internal/cpu/float_rows.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "dtensor/tensor/internal/cpu/row_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "dtensor/tensor/internal/cpu/float_rows.cc"
#include <hwy/foreach_target.h>  // Includes this file once per target.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dtensor::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// Magnitudes order as their bits do, with NaN above all.
float LargestMagnitudeImpl(const float* values, int64_t count, float least) {
  constexpr hn::ScalableTag<int32_t> kBits;
  auto most = hn::Set(kBits, std::bit_cast<int32_t>(least));
  const auto raise = [&](auto some)
                         HWY_ATTR { most = hn::Max(most, hn::BitCast(kBits, hn::Abs(some))); };
  for (; count >= kLanes; count -= kLanes, values += kLanes) raise(hn::LoadU(kFloats, values));
  if (count > 0) raise(hn::LoadN(kFloats, values, count));
  return std::bit_cast<float>(hn::ReduceMax(kBits, most));
}

void ScaleAndClampImpl(float* values, int64_t count, float scale, float limit) {
  const auto factor = hn::Set(kFloats, scale), high = hn::Set(kFloats, limit);
  for (; count >= kLanes; count -= kLanes, values += kLanes)
    hn::StoreU(hn::Clamp(hn::Mul(hn::LoadU(kFloats, values), factor), hn::Neg(high), high), kFloats,
               values);
  for (; count > 0; --count, ++values) *values = std::clamp(*values * scale, -limit, limit);
}

void AddProductImpl(float* row, int64_t count, const float* factors, const float* rows,
                    int64_t depth) {
  constexpr int64_t kVectors = 4;
  int64_t at = 0;
  for (; HWY_NATIVE_FMA && at + kVectors * kLanes <= count; at += kVectors * kLanes) {
    hn::Vec<decltype(kFloats)> sums[kVectors];
    for (auto& sum : sums) sum = hn::Zero(kFloats);
    for (int64_t k = 0; k < depth; ++k) {
      const auto factor = hn::Set(kFloats, factors[k]);
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kVectors; ++i)
        sums[i] =
            hn::MulAdd(factor, hn::LoadU(kFloats, rows + k * count + at + i * kLanes), sums[i]);
    }
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kVectors; ++i) {
      float* const place = row + at + i * kLanes;
      hn::StoreU(hn::Add(hn::LoadU(kFloats, place), sums[i]), kFloats, place);
    }
  }
  for (; at < count; ++at) {
    float sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum = std::fma(factors[k], rows[k * count + at], sum);
    row[at] += sum;
  }
}

}  // namespace
}  // namespace dtensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dtensor::cpu {

HWY_EXPORT(LargestMagnitudeImpl);
HWY_EXPORT(ScaleAndClampImpl);
HWY_EXPORT(AddProductImpl);

float LargestMagnitude(const float* values, int64_t count, float least) {
  return HWY_DYNAMIC_DISPATCH(LargestMagnitudeImpl)(values, count, least);
}

void ScaleAndClamp(float* values, int64_t count, float scale, float limit) {
  HWY_DYNAMIC_DISPATCH(ScaleAndClampImpl)(values, count, scale, limit);
}

void AddProduct(float* row, int64_t count, const float* factors, const float* rows, int64_t depth) {
  HWY_DYNAMIC_DISPATCH(AddProductImpl)(row, count, factors, rows, depth);
}

}  // namespace dtensor::cpu
#endif
