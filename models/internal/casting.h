#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/model.h"

// Reading a result of these fails, by the tensor's name, at a value that the new dtype can't hold.
namespace dtensor::models {

absl::StatusOr<Item> Cast(Item item, DType to);

// Multiplies a quantised weight by its scales in f32, and rounds once. `config` may be null.
absl::StatusOr<Item> Dequantise(Item weight, const Item& scales, DType to,
                                const ModelConfig* config);

}  // namespace dtensor::models
