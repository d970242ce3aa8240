#pragma once

#include <cmath>
#include <string_view>

#include "dtensor/tensor/error.h"

namespace dtensor::nn {

inline void ExpectInRange(std::string_view name, double value, double limit = INFINITY) {
  if (value >= 0 && value < limit) return;
  ThrowInvalid(name, " is ", value, "; it must be at least 0, and less than ", limit);
}

}  // namespace dtensor::nn
