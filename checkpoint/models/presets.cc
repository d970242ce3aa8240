#include "dtensor/checkpoint/models/presets.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace dtensor::checkpoint {

const Preset* FindPreset(std::string_view name) {
  for (const Preset& preset : AllPresets()) {
    if (absl::EqualsIgnoreCase(preset.name, name)) return &preset;
  }
  return nullptr;
}

std::string ListPresets(bool layouts) {
  std::string names;
  for (const Preset& preset : AllPresets()) {
    if (preset.is_layout() == layouts)
      absl::StrAppend(&names, names.empty() ? "" : ", ", preset.name);
  }
  return names;
}

}  // namespace dtensor::checkpoint
