#pragma once

#include "absl/functional/function_ref.h"
#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Collective. Adds to grad() of every leaf that `loss`, which has one element, depends on. What
// each operator saved is freed once it has been used, so a graph is walked once. Throws Error.
void Backward(const DTensor& loss);
// For a tensor of any shape, with its gradient in any layout.
void Backward(const DTensor& output, const DTensor& gradient);
// For several at once, which may share a part of their graph.
void Backward(absl::Span<const DTensor> outputs, absl::Span<const DTensor> gradients);

// Collective. Calls `passes`, in which each Backward leaves unreduced what it would have to move to
// reach a leaf. Each rank adds that up in f32, and the sums move once, at the end. Until then those
// leaves' gradients can't be read. Throws Error.
void AccumulateGradients(absl::FunctionRef<void()> passes);

}  // namespace dtensor

#pragma GCC visibility pop
