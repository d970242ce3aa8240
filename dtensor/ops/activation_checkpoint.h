#pragma once

#include <functional>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

using TensorFunction = std::function<std::vector<DTensor>(const std::vector<DTensor>& inputs)>;

// Collective. Returns `function(inputs)`, but frees what its operators save for Backward. Backward
// calls it again, with the same random draws, so the gradients keep their bits. It must own what it
// captures, and do the same both times. Throws Error.
std::vector<DTensor> ActivationCheckpoint(TensorFunction function, std::vector<DTensor> inputs);

}  // namespace dtensor

#pragma GCC visibility pop
