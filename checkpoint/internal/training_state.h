#pragma once

#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/models/internal/leaders.h"

// The entries of an optimiser's state that are not saved and loaded as other tensors are.
namespace dtensor::checkpoint {

class Workers;

// A parameter's state is named PREFIX + PARAMETER + "." + KEY.
inline constexpr const char* kOptimizerStatePrefix = "optimizer.state.";
// Such a key. An f64 scalar.
inline constexpr const char* kLearningRateName = "learning_rate";
// kRandomStreamName is i64[2]: a rank's seed and draws. It is stored so if all ranks have the same.
// Otherwise it has three numbers for each rank: those two, and a hash of the mesh that the rank
// trained on.

// Collective. `state`, with the random stream as it is stored.
absl::StatusOr<StateDict> WithStoredRandomStream(World& world, const Workers& workers,
                                                 StateDict state);

// What a load fills in place of `state`: no learning rate or random stream that the checkpoint
// lacks, and room for every rank's stream if it has those.
StateDict FitTrainingState(const Contents& contents, StateDict state);
// Afterwards, gives this rank its own stream.
absl::Status TakeLoadedRandomStream(const StateDict& state, const StateDict& filled);

}  // namespace dtensor::checkpoint
