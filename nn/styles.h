#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtensor/nn/parallelize.h"

#pragma GCC visibility push(default)

// Styles for Parallelize. Placements are on the tensor axis. An `input` says how a local tensor is
// laid out; a distributed one knows. Shard{-1} means as the layer cuts those features.
namespace dtensor::nn {

// Cuts a Linear's output features, or an Embedding's width. The input is replicated first.
struct ColwiseParallel {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  Placement input = Replicate{};
  Placement output = Shard{-1};
  bool use_local_output = false;
};

// Cuts a Linear's input features, and its input to match; or an Embedding's vocabulary.
struct RowwiseParallel {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  // By default Shard{-1} for a Linear, and Replicate for an Embedding.
  std::optional<Placement> input = std::nullopt;
  Placement output = Replicate{};
  bool use_local_output = false;
};

// Runs a module, such as a norm or dropout, on its input cut along `dim`.
struct SequenceParallel {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  int dim = 1;
  bool use_local_output = false;
};

// What happens to one tensor. With neither placement, it is left untouched.
struct Preparation {
  // A local tensor's, which must be given for one.
  std::optional<Placement> given = std::nullopt;
  std::optional<Placement> desired = std::nullopt;
};

// Redistributes a module's inputs once, for all that use them inside.
struct PrepareInput {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  // One for each positional tensor, or none.
  std::vector<Preparation> positional = {};
  // A name that a call lacks is an error.
  std::map<std::string, Preparation> named = {};
  bool use_local_output = false;
};

// The same for its outputs.
struct PrepareOutput {
  StyleEffects operator()(Module& module, const TensorAxis& axis) const;

  std::vector<Preparation> positional = {};
  std::map<std::string, Preparation> named = {};
  bool use_local_output = false;
};

}  // namespace dtensor::nn

#pragma GCC visibility pop
