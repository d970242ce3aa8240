#pragma once

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// If the config is a params.json, adds the config.json with which transformers loads the model as a
// Llama, and makes that the config. The tensors have Hugging Face's names by now.
absl::Status AddHuggingFaceConfig(Model& model);

}  // namespace dtensor::models
