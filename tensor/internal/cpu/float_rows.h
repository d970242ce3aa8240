#pragma once

#include <cstdint>

// Arithmetic on runs of floats, with the same bits on every instruction set.
namespace dtensor::cpu {

// Of the values and `least`, or NaN if any is.
float LargestMagnitude(const float* values, int64_t count, float least);
// Multiplies, and keeps the products within `limit` of 0.
void ScaleAndClamp(float* values, int64_t count, float scale, float limit);
// Adds to `row` the product of `factors` and `rows`, a row-major matrix of `depth` by `count`.
void AddProduct(float* row, int64_t count, const float* factors, const float* rows, int64_t depth);

}  // namespace dtensor::cpu
