#include "dtensor/models/presets.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/json_reader.h"

namespace dtensor {

std::string Preset::About() const { return *(*JsonValue::Parse(text))["about"].AsString(); }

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

}  // namespace dtensor
