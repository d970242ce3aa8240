#pragma once

#include <memory>

#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor {

// What a float8 DTensor has beside its payload. Its value is the payload over the scale.
struct Float8Scale {
  // How many elements share a scale along a dim that has just one.
  static constexpr int64_t kWholeDim = 0;

  bool is_per_tensor() const { return block.empty(); }

  // f32, in the layout of ScaleLayout. Tensors share its memory only if they share the payload's,
  // so that loading into one leaves the others sound.
  DTensor scale;
  // How many elements share a scale along each dim. Empty for one scale in all.
  Dims block;
  DType original_dtype;
  // The payload is a view of part of another tensor, which has the same scale.
  bool is_of_a_part = false;
  // Set if the tensor was handed on before it had arrived.
  std::shared_ptr<Handle> arrival = nullptr;
};

// Where the scales of `payload` lie: cut with it, and replicated along an axis whose cuts fall
// inside a block. So a rank always has the scales of all that it holds. Throws Error.
BoundLayout ScaleLayout(World& world, const BoundLayout& payload, DimsView block);

// The scales of the elements of `box`.
Box BlocksOf(const Box& box, DimsView block);

}  // namespace dtensor
