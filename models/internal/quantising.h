#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/reshaping.h"
#include "dtensor/models/internal/scales.h"

// Float8 with a scale for each block, in torchao's arithmetic. Below, `values` are the row-major
// elements of `box`, and `amax` and `scales` have one element for each of BlocksOf(box).
namespace dtensor::models {

// The float8 weight and its "_scale_inv". `block` is for its last two dims. Adds it to
// `model.quantised`.
absl::StatusOr<Family> Quantise(const Item& weight, DType to, const std::vector<int64_t>& block,
                                Model& model);

// The same with a "_scale" for each row, or for each whole matrix.
absl::StatusOr<Family> QuantiseWhole(const Item& weight, DType to, bool by_row, Model& model);

// Whether it has a map, in which no source is one of `model.quantised`.
bool IsMappedFromSources(const Item& item, const Model& model);

// Raises each to the largest magnitude in its block, or to NaN.
void RaiseAmax(const float* values, const Box& box, const Blocks& blocks, float* amax);
// What each block is multiplied by. Fails, by the weight's name, unless all of `amax` are finite.
absl::StatusOr<std::vector<float>> ScalesFor(std::vector<float> amax, const Quantised& about);
// Leaves values that only need rounding to `to`.
void ScaleToFit(float* values, const Box& box, const Blocks& blocks, const float* scales, DType to);

}  // namespace dtensor::models
