#pragma once

#include "absl/status/statusor.h"
#include "dtensor/models/internal/config_update.h"
#include "dtensor/models/internal/transform_steps.h"

namespace dtensor::models {

// What the steps so far have done.
struct History {
  CastLog casts;
  // Whether they are a plan's.
  bool is_stored = false;
};

// Carries out one step that matches tensors by name, and returns whether anything matched.
absl::StatusOr<bool> RunStep(const TransformStep& step, Model& model, History& history);

}  // namespace dtensor::models
