#pragma once

#include <functional>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor::nn {

// A matmul for each of this rank's experts.
struct ExpertProducts {
  enum Kind : uint8_t { kOutput, kInputGradient, kWeightGradient };
  struct Product {
    Tensor out;
    Tensor first;
    Tensor second;
  };

  World& world;
  Kind kind;
  std::vector<Product> each;
  // The axes that cut an expert's whole product along each of its dims.
  const DeviceMesh& mesh;
  const std::vector<int>& row_axes;
  const std::vector<int>& depth_axes;
  const std::vector<int>& column_axes;
};

void MultiplyPlainly(const ExpertProducts& products);

// Multiplies each run of the local tensor `rows` by its expert's matrix in this rank's part of
// `weight`, which is [expert, out, in]. Ranks along `token_axes` have other rows for the same
// experts.
DTensor ExpertLinear(const DTensor& rows, const DTensor& weight, const std::vector<int64_t>& counts,
                     const std::vector<int>& token_axes,
                     const std::function<void(const ExpertProducts&)>& multiply);

}  // namespace dtensor::nn
