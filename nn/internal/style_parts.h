#pragma once

#include "dtensor/nn/layers.h"
#include "dtensor/nn/styles.h"

// What the library's styles share.
namespace dtensor::nn {

// How a style cuts a layer, and the tensors around it.
struct LayerCut {
  static LayerCut Colwise(const Linear& linear, const TensorAxis& axis,
                          const ColwiseParallel& style);
  static LayerCut Rowwise(const Linear& linear, const TensorAxis& axis,
                          const RowwiseParallel& style);

  std::vector<std::pair<Parameter*, Placement>> placements;
  Placement given_input;
  Placement input;
  Placement output;
  std::optional<int64_t> in_features = std::nullopt;
};

// Calls `prepare` on each tensor whose entry has a placement, after giving a local one its layout.
void PrepareEach(Values& values, const TensorAxis& axis, const std::vector<Preparation>& positional,
                 const std::map<std::string, Preparation>& named,
                 absl::FunctionRef<DTensor(const DTensor&, const Preparation&)> prepare);

}  // namespace dtensor::nn
