#pragma once

#include "dtensor/nn/microbatches.h"
#include "dtensor/nn/sequential.h"

// For a model with several stages. A failure on one stage poisons the world, since the others can't
// know of it.
namespace dtensor::nn {

// See Sequential::Call.
Values CallPipeline(Sequential& model, const Values& inputs);
// See ForwardBackward.
DTensor TrainPipeline(Sequential& model, const std::vector<Values>& microbatches,
                      const LossFunction& loss);

}  // namespace dtensor::nn
