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

template <int64_t kRows>
void AddRows(float* sums, int64_t stride, const float* left, const float* right, int64_t depth,
             int64_t columns) {
  int64_t at = 0;
  for (; HWY_NATIVE_FMA && at + kLanes <= columns; at += kLanes) {
    hn::Vec<decltype(kFloats)> products[kRows];
    for (auto& product : products) product = hn::Zero(kFloats);
    for (int64_t k = 0; k < depth; ++k) {
      const auto shared = hn::LoadU(kFloats, right + k * columns + at);
      HWY_UNROLL(8)
      for (int64_t row = 0; row < kRows; ++row)
        products[row] = hn::MulAdd(hn::Set(kFloats, left[row * depth + k]), shared, products[row]);
    }
    HWY_UNROLL(8)
    for (int64_t row = 0; row < kRows; ++row) {
      float* const place = sums + row * stride + at;
      hn::StoreU(hn::Add(hn::LoadU(kFloats, place), products[row]), kFloats, place);
    }
  }
  for (; at < columns; ++at) {
    for (int64_t row = 0; row < kRows; ++row) {
      float product = 0;
      for (int64_t k = 0; k < depth; ++k)
        product = std::fma(left[row * depth + k], right[k * columns + at], product);
      sums[row * stride + at] += product;
    }
  }
}

void AddProductImpl(float* sums, int64_t stride, const float* left, const float* right,
                    int64_t rows, int64_t depth, int64_t columns) {
  for (int64_t row = 0, count = 0; row < rows; row += count) {
    count = rows - row >= 8 ? 8 : 1;
    (count == 8 ? AddRows<8> : AddRows<1>)(sums + row * stride, stride, left + row * depth, right,
                                           depth, columns);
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

void AddProduct(float* sums, int64_t stride, const float* left, const float* right, int64_t rows,
                int64_t depth, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(AddProductImpl)(sums, stride, left, right, rows, depth, columns);
}

}  // namespace dtensor::cpu
#endif
