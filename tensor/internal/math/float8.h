#pragma once

#include "dtensor/tensor/internal/math/math.h"

// Scaled float8 on one rank's tensors. Scales are f32, and are broadcast.
namespace dtensor::math {

// The dtype's largest value over each amax, as torchao rounds it.
Tensor ScaleOfAmax(const Tensor& amax, DType dtype, bool power_of_two);
Tensor Reciprocal(const Tensor& x);

// Multiplies in f32, clamps to the range of `out`, and rounds to nearest even.
void Quantize(const Tensor& out, const Tensor& x, const Input& scale);
void Dequantize(const Tensor& out, const Tensor& payload, const Input& inverse_scale);

// A float8 matrix, with one scale, or with one for each index of the dim that a product keeps.
struct ScaledMatrix {
  ScaledMatrix Transposed() const {
    return {payload.Transpose(0, 1), scale.ndim() == 2 ? scale.Transpose(0, 1) : scale};
  }

  Tensor payload;
  Tensor scale;
};

// Sums in f32, or as a GPU's float8 tensor cores do; see docs/float8.md. `bias` may be undefined.
void ScaledMatMul(const Tensor& out, const ScaledMatrix& a, const ScaledMatrix& b,
                  const Tensor& bias, bool fast_accumulation);

}  // namespace dtensor::math
