#pragma once

#include <optional>
#include <vector>

#include "dtensor/nn/parallelize.h"

namespace dtensor::nn {

// What each axis of a mesh does for Parallelize. The constructor throws Error.
struct AxisRoles {
  AxisRoles(const DeviceMesh& mesh, const ParallelOptions& options);

  TensorAxis On(const DeviceMesh& mesh) const { return {mesh, tensor, expert, context}; }

  std::optional<int> tensor;
  std::optional<int> expert;
  std::optional<int> context;
  std::optional<int> pipeline;
  std::vector<int> fully_sharded;
};

}  // namespace dtensor::nn
