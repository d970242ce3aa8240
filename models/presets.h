#pragma once

#include <string>
#include <string_view>

#include "absl/types/span.h"

#pragma GCC visibility push(default)

namespace dtensor {

// A built-in layout or transform: one of the files of presets/.
struct Preset {
  std::string_view name;
  // JSON.
  std::string_view text;

  bool is_layout() const { return text.find("\"transforms\"") == std::string_view::npos; }
  // One sentence.
  std::string About() const;
};

// Sorted by name.
absl::Span<const Preset> AllPresets();
// Null if there is none. Names match in any letter case.
const Preset* FindPreset(std::string_view name);
// "fsdp, gpt2, llama".
std::string ListPresets(bool layouts);

}  // namespace dtensor

#pragma GCC visibility pop
