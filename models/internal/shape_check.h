#pragma once

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// Compares the shapes with those that the config gives, or without one with each other. It fails
// for a tensor that is merged wrongly, or that contradicts a config which the caller named. Any
// other sign that this is only a part of the model goes into `shortfall`.
absl::Status CheckShapes(Model& model, absl::Status& shortfall);

}  // namespace dtensor::models
