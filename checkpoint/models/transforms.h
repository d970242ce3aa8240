#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/models/contents.h"

namespace dtensor::checkpoint {

// Each is a preset's name, JSON, or the path of a file of JSON. No value is read: the items get new
// ways to their values. The steps that matched anything are added to `contents.transforms`, and the
// config is kept true.
absl::Status ApplyTransforms(const std::vector<std::string>& transforms, Contents& contents);

// For the steps of a plan, which may match nothing: the plan lists the tensors that must result.
absl::Status ApplyPlannedSteps(const std::vector<std::string>& steps, Contents& contents);

}  // namespace dtensor::checkpoint
