#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"

namespace dtensor::checkpoint {

// One of the files of presets/, which the build puts into the binary.
struct Preset {
  std::string_view name;
  // JSON.
  std::string_view text;

  bool is_layout() const { return text.find("\"transforms\"") == std::string_view::npos; }
};

// Sorted by name.
absl::Span<const Preset> AllPresets();
// Null if there is none. Names match in any letter case.
const Preset* FindPreset(std::string_view name);
// "fsdp, gpt2, llama".
std::string ListPresets(bool layouts);

}  // namespace dtensor::checkpoint
