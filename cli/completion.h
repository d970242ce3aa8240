#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::cli {

// What a shell may offer after one command's name.
struct CommandWords {
  std::string name;
  std::string description;
  // Without their dashes.
  std::vector<std::string> options;
};

// A script for bash, zsh or fish.
absl::StatusOr<std::string> CompletionScript(std::string_view shell,
                                             const std::vector<CommandWords>& commands);

}  // namespace dtensor::cli
