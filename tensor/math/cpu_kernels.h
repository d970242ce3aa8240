#pragma once

#include "dtensor/tensor/math/launch.h"

namespace dtensor::math {

// Runs tasks `first` up to `end` on this thread, with the widest vectors that the CPU has.
void RunOnCpu(const Launch& launch, int64_t first, int64_t end);

}  // namespace dtensor::math
