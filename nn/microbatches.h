#pragma once

#include <functional>
#include <vector>

#include "dtensor/nn/module.h"

#pragma GCC visibility push(default)

// These are collective, and throw Error.
namespace dtensor::nn {

// Cuts dim 0 of each tensor into `count` even runs, each laid out as the tensor is. So a microbatch
// has the same rows on any mesh. A scalar goes to all of them.
std::vector<Values> SplitBatch(const Values& batch, int count);

// Gives one element. It may take targets from the microbatch's named tensors.
using LossFunction = std::function<DTensor(const Values& outputs, const Values& microbatch)>;

// Calls `model` on each microbatch, and adds the gradient of the losses' sum to its parameters,
// with one reduction. Returns that sum, in f32, on every rank of the model's mesh. With a pipeline
// axis the stages work at once, and only the last calls `loss`.
DTensor ForwardBackward(Module& model, const std::vector<Values>& microbatches,
                        const LossFunction& loss);

}  // namespace dtensor::nn

#pragma GCC visibility pop
