#pragma once

#include <cstdint>

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/dtensor/ops/mesh_group.h"

#pragma GCC visibility push(default)

// Scaled float8 tensors, with the numbers of torchao. Redistribute moves one byte per element, and
// keeps the scales with it. Gradients pass straight through, in the original dtype. These throw
// Error.
namespace dtensor {

// Which elements share a scale.
enum class Float8Scaling : uint8_t {
  kTensor,
  // Those that differ only along one dim.
  kRow,
  // A square of the last two dims.
  kBlock,
};

struct Float8Options {
  DType dtype = DType::kE4M3;
  Float8Scaling scaling = Float8Scaling::kTensor;
  // For kRow.
  int dim = -1;
  // For kBlock.
  int64_t block_size = 128;
  // Rounds each scale down to a power of two.
  bool power_of_two_scales = false;
};

// Collective. The scale is the dtype's largest value over the largest magnitude on any rank, so no
// layout changes the bits. A Partial is reduced first. A tensor that has this dtype and scaling
// already is returned as it is, and any other with a scale is refused.
//
// Zeros get a finite scale. A NaN or an infinity makes NaN of all that shares its scale.
DTensor ToFloat8(const DTensor& x, const Float8Options& options = {});
// With the given f32 scales, of the shape that scale() has. Values beyond the dtype's saturate.
DTensor ToFloat8(const DTensor& x, const DTensor& scale, const Float8Options& options = {});
// For a local tensor: one scale, from the largest magnitude in the group.
DTensor ToFloat8(const MeshGroup& group, const DTensor& x, const Float8Options& options = {});

// Joins a payload, of options.dtype, with scales that multiply it, as a checkpoint's X_scale_inv
// does. It keeps their reciprocals, so a value may differ from the product in its last f32 bit.
DTensor Float8FromParts(const DTensor& payload, const DTensor& inverse_scale, DType original_dtype,
                        const Float8Options& options = {});

// The values, in the original dtype. Cast gives them in any other.
DTensor FromFloat8(const DTensor& x);

// The identity. Its gradient is cast once it is in the layout of `x`, and goes on as float8.
DTensor CastGradientToFloat8(const DTensor& x, const Float8Options& options = {DType::kE5M2});
DTensor CastGradientToFloat8(const MeshGroup& group, const DTensor& x,
                             const Float8Options& options = {DType::kE5M2});

}  // namespace dtensor

#pragma GCC visibility pop
