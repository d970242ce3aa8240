#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "dtensor/tensor/internal/float_format.h"

namespace dtensor {

// Converts between double and a small float. Going straight from double avoids rounding twice.
template <typename Format>
struct NarrowFloat : Format {
  using Bits = typename Format::Bits;
  using Format::kBias, Format::kHasInfinity, Format::kMantissaBits, Format::kNan, Format::kOverflow,
      Format::kSign;

  static double Decode(Bits bits) {
    const uint32_t magnitude = bits & (kSign - 1);
    double value = 0;
    if (magnitude > kOverflow) {
      value = std::numeric_limits<double>::quiet_NaN();
    } else if (kHasInfinity && magnitude == kOverflow) {
      value = std::numeric_limits<double>::infinity();
    } else {
      const int exponent = std::max<int>(magnitude >> kMantissaBits, 1);
      const uint32_t significand = magnitude - ((exponent - 1) << kMantissaBits);
      value = significand * PowerOfTwo(exponent - kBias - kMantissaBits);
    }
    return (bits & kSign) != 0 ? -value : value;
  }

  static Bits Encode(double value) {
    const auto wide = std::bit_cast<uint64_t>(value);
    const uint32_t sign = wide >> 63 != 0 ? kSign : 0;
    if (value != value) return static_cast<Bits>(sign | kNan);
    const int exponent = std::max(static_cast<int>(wide >> 52 & 0x7ff) - 1023, 1 - kBias);
    if (exponent > kBias + 1) return static_cast<Bits>(sign | kOverflow);
    // Adding 2^52 steps leaves the number of steps, rounded to even, in the low bits.
    const double magnitude = sign != 0 ? -value : value;
    const double shifted = magnitude + PowerOfTwo(exponent - kMantissaBits + 52);
    const auto steps = static_cast<uint32_t>(std::bit_cast<uint64_t>(shifted));
    const uint32_t bits = ((exponent + kBias - 1) << kMantissaBits) + steps;
    return static_cast<Bits>(sign | std::min(bits, kOverflow));
  }

 private:
  static double PowerOfTwo(int exponent) {
    return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
  }
};

using Float16 = NarrowFloat<F16Format>;
using BFloat16 = NarrowFloat<BF16Format>;
using Float8E4M3 = NarrowFloat<E4M3Format>;
using Float8E5M2 = NarrowFloat<E5M2Format>;

}  // namespace dtensor
