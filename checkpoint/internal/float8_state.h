#pragma once

#include "dtensor/checkpoint/state_dict.h"

// A float8 tensor X is stored as its payload X, and X_scale_inv, which multiplies it.
namespace dtensor::checkpoint {

// The entries that stand for `state`. The inverse scales are copies on the host.
absl::StatusOr<StateDict> AsStored(const StateDict& state);
// The same for a state that will be written to.
absl::StatusOr<StateDict> AsLoaded(const StateDict& state);
// Sets the scales of `state` from what was loaded into AsStored of it.
absl::Status TakeLoadedScales(const StateDict& state, const StateDict& stored);

}  // namespace dtensor::checkpoint
