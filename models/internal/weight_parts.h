#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// A tensor that stands for a weight under another name, and is cut as that would be: a factor of a
// LoRA adapter, or the packed integers, scales or zeros of a quantiser.
struct WeightPart {
  struct Axis {
    // The tensor's dim that runs along one of the weight's, or -1.
    int dim = -1;
    // How many of the weight's indices one of its own is for.
    int64_t group = 1;
    // Why it can't be cut.
    std::string_view obstacle = {};
  };

  // Shapes count only by their ratios, so they may be one rank's. `config` may be null.
  static WeightPart Of(std::string_view name, const std::vector<Item>& items,
                       const ModelConfig* config, bool has_inputs_first);

  std::string weight;
  // One for each dim of the weight. Empty if the tensor is the weight itself.
  std::vector<Axis> axes = {};
};

}  // namespace dtensor::models
