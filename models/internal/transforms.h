#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// Each is a preset's name, JSON, or the path of a file of JSON. No value is read: the items get new
// ways to their values. The steps that matched anything are added to `model.transforms`, and the
// config is kept true.
absl::Status ApplyTransforms(const std::vector<std::string>& transforms, Model& model);

// For the steps of a plan, which may match nothing: the plan lists the tensors that must result.
absl::Status ApplyPlannedSteps(const std::vector<std::string>& steps, Model& model);

}  // namespace dtensor::models
