#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/folder.h"

namespace dtensor::checkpoint {

// The folder inside a trainer's that has the checkpoint: the one that a "latest" file names, or
// else its only step. Empty if there is none.
absl::StatusOr<std::string> FindStepFolder(const Folder& folder, bool has_loose_weights);
// The folder above, if this is a step that it points to or might. It may have the config.
std::string FindRunFolder(const std::string& folder);

}  // namespace dtensor::checkpoint
