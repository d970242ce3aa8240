#pragma once

#include "dtensor/nn/float8/float8_linear.h"
#include "dtensor/nn/internal/expert_linear.h"

namespace dtensor::nn {

// Collective. Multiplies as if each expert were a Float8Linear, with one all-reduce for each
// operand's scales.
void MultiplyScaled(const ExpertProducts& products, const Float8Config& config);

}  // namespace dtensor::nn
