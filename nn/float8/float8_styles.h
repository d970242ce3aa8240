#pragma once

#include <string>

#include "dtensor/nn/styles.h"

#pragma GCC visibility push(default)

// The styles of styles.h for Float8Linear. Weights are cut alike. An input is cast to e4m3 before
// it is redistributed, and an output's gradient to e5m2. Outputs move in high precision. The
// layers' configs must give the input, and the gradient, one scale.
namespace dtensor::nn {

struct Float8ColwiseParallel {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  Placement input = Replicate{};
  Placement output = Shard{-1};
  bool use_local_output = false;
};

struct Float8RowwiseParallel {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  Placement input = Shard{-1};
  Placement output = Replicate{};
  bool use_local_output = false;
};

// Casts and gathers a module's input once, for all the Float8Linear layers that use it. An entry
// with no `desired` is only cast, and one with neither placement is left untouched.
struct Float8PrepareInput {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  std::vector<Preparation> positional = {};
  std::map<std::string, Preparation> named = {};
  bool use_local_output = false;
  // Only e4m3 is supported.
  DType dtype = DType::kE4M3;
  // The dotted name of the layer whose config applies. By default all inside, which must agree.
  std::string config_from = {};
};

}  // namespace dtensor::nn

#pragma GCC visibility pop
