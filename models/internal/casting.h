#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/model.h"

// Reading a result of these fails, by the tensor's name, at a value that the new dtype can't hold.
namespace dtensor::models {

// The position of the first of `count` values that `to` can't hold, or `count`.
int64_t FindMisfit(DType from, DType to, const std::byte* data, int64_t count);

absl::StatusOr<Item> Cast(Item item, DType to);

// Multiplies a quantised weight by its scales in f32, and rounds once. `config` may be null.
absl::StatusOr<Item> Dequantise(Item weight, const Item& scales, DType to,
                                const ModelConfig* config);

}  // namespace dtensor::models
