#pragma once

#include <cstdint>

namespace dtensor {

// The fields of a float of 16 bits or fewer. Without infinity (e4m3), the top exponent holds
// numbers, only all ones is NaN, and overflow saturates.
template <typename BitsType, int kExponentBits, int kMantissaWidth, bool kWithInfinity = true>
struct FloatFormat {
  using Bits = BitsType;

  static constexpr int kMantissaBits = kMantissaWidth;
  static constexpr bool kHasInfinity = kWithInfinity;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1u << (kExponentBits + kMantissaBits);
  static constexpr uint32_t kTopExponent = kSign - (1u << kMantissaBits);
  static constexpr uint32_t kNan =
      kHasInfinity ? kTopExponent | 1u << (kMantissaBits - 1) : kSign - 1;
  static constexpr uint32_t kOverflow = kHasInfinity ? kTopExponent : kSign - 2;
};

using F16Format = FloatFormat<uint16_t, 5, 10>;
using BF16Format = FloatFormat<uint16_t, 8, 7>;
using E4M3Format = FloatFormat<uint8_t, 4, 3, /*kWithInfinity=*/false>;
using E5M2Format = FloatFormat<uint8_t, 5, 2>;

}  // namespace dtensor
