#pragma once

#include <vector>

#include "absl/status/status.h"
#include "dtensor/collectives/world.h"

namespace dtensor {

// Ends a call among `ranks` with an error that all of them should have computed alike. They meet to
// make sure: if they all did, the world stays usable, and otherwise it is poisoned. Without that, a
// rank that went on alone would pair its next call with the others' current one.
//
// `ranks` may hold repeats, and ranks that don't exist. One that lacks this rank meets nobody.
absl::Status FailTogether(World& world, std::vector<int> ranks, const absl::Status& error);

}  // namespace dtensor
