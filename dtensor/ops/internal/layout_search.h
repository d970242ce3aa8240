#pragma once

#include <vector>

#include "dtensor/dtensor/ops/internal/sharding.h"

namespace dtensor::ops {

// All on one mesh.
struct ChosenLayouts {
  std::vector<BoundLayout> inputs;
  std::vector<BoundLayout> outputs;
  std::vector<Sharding::Change> changes;
};

// Lists the layouts that the rule allows on the inputs' mesh, and takes those that the planner
// reaches with the fewest bytes, and then with the fewest inputs changed.
ChosenLayouts SearchLayouts(const ShardingRule& rule, absl::Span<const DTensor> inputs);

}  // namespace dtensor::ops
