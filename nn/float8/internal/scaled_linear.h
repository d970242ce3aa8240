#pragma once

#include "dtensor/nn/float8/float8_linear.h"

namespace dtensor::nn {

// Linear, in float8. `x` and `weight` may be float8 already.
DTensor ScaledLinear(const DTensor& x, const DTensor& weight, const std::optional<DTensor>& bias,
                     WeightOrder order, const Float8Config& config);

// Whether the weight is cast alike for both of its matmuls, with one scale.
bool HasOneWeightCast(const Float8Config& config);
// The same for the input, and for the output's gradient.
bool HasOneInputCast(const Float8Config& config);
bool HasOneGradientCast(const Float8Config& config);

// Makes the layer take the gradient of `output`, which it gave and which has since been
// redistributed, where that now lies. It then casts the gradient before it moves it.
void TakeGradientBeforeItMoves(const DTensor& output);

}  // namespace dtensor::nn
