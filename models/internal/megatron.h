#pragma once

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// Fails unless the tensors, which have Hugging Face's names, are all of the config's model, and the
// trainer's settings are that model's.
absl::Status CheckAgainstConfig(Model& model);

// Adds what Megatron-Core's loader wants beside the tensors, which have its names.
absl::Status AddMegatronEntries(Model& model);

}  // namespace dtensor::models
