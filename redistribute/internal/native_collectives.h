#pragma once

#include <optional>

#include "dtensor/collectives/exchange.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// The collective that `rank` makes from input `slot` to output `slot`, if the plan is exactly one
// all-gather, reduce-scatter or all-reduce over some mesh axes.
std::optional<Exchange::Collective> AsCollective(const Plan& plan, int rank, int world_size,
                                                 int slot);

}  // namespace dtensor
