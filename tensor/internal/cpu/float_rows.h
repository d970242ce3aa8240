#pragma once

#include <cstdint>

// Arithmetic on runs of floats, with the same bits on every instruction set.
namespace dtensor::cpu {

// Of the values and `least`, or NaN if any is.
float LargestMagnitude(const float* values, int64_t count, float least);
// Multiplies, and keeps the products within `limit` of 0.
void ScaleAndClamp(float* values, int64_t count, float scale, float limit);
// Adds the product of two row-major matrices to `sums`, whose rows lie `stride` apart.
void AddProduct(float* sums, int64_t stride, const float* left, const float* right, int64_t rows,
                int64_t depth, int64_t columns);

}  // namespace dtensor::cpu
