#pragma once

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

struct NeededTensors {
  // Names a tensor or a layer that the config's model needs, and the checkpoint lacks.
  absl::Status missing;
  // Whether every one was found. Nothing is known without a preset for the config, or where tensors
  // have names that the preset doesn't know.
  bool has_all = false;
};

NeededTensors CheckNeededTensors(const Model& model);

}  // namespace dtensor::models
