#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"

namespace dtensor {

// What the usual names of mesh axes mean, to presets and to modules alike.
enum class AxisRole : uint8_t {
  // Cuts each layer's weights.
  kTensor,
  // Cuts the batch, and stores a part of each parameter.
  kFullySharded,
  // Gives each stage some of the layers.
  kPipeline,
  // Gives each rank some of a layer's experts.
  kExpert,
  // These two cut the batch or the sequence, and replicate the parameters.
  kData,
  kContext,
};

inline constexpr std::pair<std::string_view, AxisRole> kAxisNames[] = {
    {"tp", AxisRole::kTensor}, {"fsdp", AxisRole::kFullySharded}, {"pp", AxisRole::kPipeline},
    {"dp", AxisRole::kData},   {"replica", AxisRole::kData},      {"cp", AxisRole::kContext},
    {"ep", AxisRole::kExpert}};

// In any letter case. Empty for any other name.
inline std::optional<AxisRole> RoleOfAxis(std::string_view name) {
  for (const auto& [known, role] : kAxisNames) {
    if (absl::EqualsIgnoreCase(name, known)) return role;
  }
  return std::nullopt;
}

}  // namespace dtensor
