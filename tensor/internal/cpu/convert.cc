#include "dtensor/tensor/internal/cpu/convert.h"

#include <algorithm>
#include <cstring>

#include "dtensor/tensor/internal/cpu/row_targets.h"
#include "dtensor/tensor/internal/widened_float.h"
#include "dtensor/tensor/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "dtensor/tensor/internal/cpu/convert.cc"
#include <hwy/foreach_target.h>  // Includes this file once per target.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dtensor::cpu::HWY_NAMESPACE {
namespace {

// A fixed count lets the compiler vectorise the loops.
constexpr int64_t kBlock = 256;

using Widener = void (*)(const std::byte* from, float* to);
using Narrower = void (*)(const float* from, std::byte* to);

template <typename Format>
void WidenBlock(const std::byte* __restrict from, float* __restrict to) {
  const auto* stored = reinterpret_cast<const Format::Stored*>(from);
  for (int64_t i = 0; i < kBlock; ++i) to[i] = Format::Widen(stored[i]);
}

template <typename Format>
void NarrowBlock(const float* __restrict from, std::byte* __restrict to) {
  auto* stored = reinterpret_cast<Format::Stored*>(to);
  for (int64_t i = 0; i < kBlock; ++i) stored[i] = Format::Narrow(from[i]);
}

template <typename Format>
constexpr std::pair<Widener, Narrower> kBlockOps = {WidenBlock<Format>, NarrowBlock<Format>};

// From f32 to e5m2, in the order of DType. A float holds all their values, so a conversion through
// it rounds once.
constexpr std::pair<Widener, Narrower> kThroughFloat[] = {
    kBlockOps<formats::Native<float>>, kBlockOps<formats::F16>, kBlockOps<formats::BF16>,
    kBlockOps<formats::E4M3>, kBlockOps<formats::E5M2>};

void ConvertThroughFloat(int64_t count, DType to_dtype, std::byte* to, DType from_dtype,
                         const std::byte* from) {
  const int64_t to_size = SizeOf(to_dtype);
  const int64_t from_size = SizeOf(from_dtype);
  const Widener widen = kThroughFloat[static_cast<int>(from_dtype) - 1].first;
  const Narrower narrow = kThroughFloat[static_cast<int>(to_dtype) - 1].second;
  float wide[kBlock];
  for (; count >= kBlock; count -= kBlock, from += kBlock * from_size, to += kBlock * to_size) {
    if (from_dtype == DType::kF32) {
      narrow(reinterpret_cast<const float*>(from), to);
    } else if (to_dtype == DType::kF32) {
      widen(from, reinterpret_cast<float*>(to));
    } else {
      widen(from, wide);
      narrow(wide, to);
    }
  }
  if (count == 0) return;
  alignas(float) std::byte last[sizeof(wide)] = {};
  std::memcpy(last, from, count * from_size);
  widen(last, wide);
  narrow(wide, last);
  std::memcpy(to, last, count * to_size);
}

}  // namespace
}  // namespace dtensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dtensor::cpu {

HWY_EXPORT(ConvertThroughFloat);

void Convert(int64_t count, DType to_dtype, std::byte* to, DType from_dtype,
             const std::byte* from) {
  if (FitsInFloat(from_dtype) && FitsInFloat(to_dtype))
    return HWY_DYNAMIC_DISPATCH(ConvertThroughFloat)(count, to_dtype, to, from_dtype, from);
  for (int64_t i = 0; i < count; ++i) {
    Scalar::Load(from_dtype, from + i * SizeOf(from_dtype))
        .Store(to_dtype, to + i * SizeOf(to_dtype));
  }
}

}  // namespace dtensor::cpu
#endif
