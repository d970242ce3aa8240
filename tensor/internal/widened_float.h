#pragma once

#include <cstdint>
#include <cstring>

#include "dtensor/base/host_device.h"
#include "dtensor/tensor/internal/float_format.h"

// Narrow floats as float, with no branch or table, for kernels of both kinds.
namespace dtensor::formats {

template <typename To, typename From>
DT_HOST_DEVICE To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// For a GPU kernel's results. A GPU's arithmetic has one NaN, where a CPU's passes on an operand's,
// so on the host this makes the kernel's double do the same.
DT_HOST_DEVICE float AsComputed(float value) {
#if !defined(__CUDA_ARCH__)
  if (value != value) return BitCast<float>(0x7fffffff);  // NOLINT(misc-redundant-expression)
#endif
  return value;
}

// A format says how a stored element becomes the value that is accumulated, and back.
template <typename T>
struct Native {
  using Stored = T;
  using Wide = T;

  static DT_HOST_DEVICE T Widen(T stored) { return stored; }
  static DT_HOST_DEVICE T Narrow(T wide) { return wide; }
};

// As NarrowFloat, but through float, since most GPUs are slow at double.
template <typename Format>
struct Widened : Format {
  using Bits = typename Format::Bits;
  using Stored = Bits;
  using Wide = float;
  using Format::kHasInfinity, Format::kMantissaBits, Format::kNan, Format::kOverflow, Format::kSign;

  static constexpr uint32_t kBias = Format::kBias;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kFloatSign = 0x80000000;
  static constexpr uint32_t kFloatInfinity = 0x7f800000;

  static DT_HOST_DEVICE float Widen(Bits stored) {
    if constexpr (kBias == 127) {
      return BitCast<float>(uint32_t{stored} << kDropped);
    } else {
      const uint32_t magnitude = stored & (kSign - 1);
      // The product moves the exponent, and normalises a subnormal.
      uint32_t bits = BitCast<uint32_t>(BitCast<float>(magnitude << kDropped) *
                                        BitCast<float>((254 - kBias) << 23));
      if (kHasInfinity && magnitude == kOverflow) bits = kFloatInfinity;
      if (magnitude > kOverflow) bits = kFloatInfinity | 1u << 22;
      return BitCast<float>((stored & kSign) != 0 ? bits | kFloatSign : bits);
    }
  }

  static DT_HOST_DEVICE Bits Narrow(float wide) {
    const uint32_t magnitude = BitCast<uint32_t>(wide) & ~kFloatSign;
    const uint32_t half_to_even = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    uint32_t bits = (magnitude - ((127 - kBias) << 23) + half_to_even) >> kDropped;
    if (kBias != 127 && magnitude < (128 - kBias) << 23) {
      // Adding 2^23 subnormal steps leaves the number of steps, rounded to even, in the low bits.
      constexpr uint32_t kShifter = (128 - kBias + kDropped) << 23;
      bits = BitCast<uint32_t>(BitCast<float>(magnitude) + BitCast<float>(kShifter)) - kShifter;
    }
    if (bits > kOverflow) bits = magnitude > kFloatInfinity ? kNan : kOverflow;
    return static_cast<Bits>((BitCast<uint32_t>(wide) & kFloatSign) != 0 ? bits | kSign : bits);
  }
};

using F16 = Widened<F16Format>;
using BF16 = Widened<BF16Format>;
using E4M3 = Widened<E4M3Format>;
using E5M2 = Widened<E5M2Format>;

}  // namespace dtensor::formats
