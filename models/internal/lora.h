#pragma once

#include <string>

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// Adds a PEFT LoRA adapter to the weights that it was trained on, in f32 and with one rounding.
// `path` is its folder. Or it is its adapter_config.json, and the adapter's tensors are among the
// model's own, as in the state dict of a model that PEFT has wrapped.
absl::Status MergeAdapter(const std::string& path, Model& model);

}  // namespace dtensor::models
