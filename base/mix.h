#pragma once

#include <cstdint>

#include "dtensor/base/host_device.h"

namespace dtensor {

// Scrambles all bits of `value`, one to one. The constants are SplitMix64's.
DT_HOST_DEVICE constexpr uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

}  // namespace dtensor
