#pragma once

#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Collective. Adds to grad() of every leaf that `loss`, which has one element, depends on. What
// each operator saved is freed once it has been used, so a graph is walked once. Throws Error.
void Backward(const DTensor& loss);
// For a tensor of any shape, with its gradient in any layout.
void Backward(const DTensor& output, const DTensor& gradient);

}  // namespace dtensor

#pragma GCC visibility pop
