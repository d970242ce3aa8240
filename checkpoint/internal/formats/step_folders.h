#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/folder.h"

namespace dtensor::checkpoint {

// The folder inside a trainer's that has the checkpoint: the one that a "latest" file names, or
// else its only step. Empty if there is none.
absl::StatusOr<std::string> FindStepFolder(const Folder& folder, const Paths& loose_files);
// The step that the folder's "latest" file names. Empty if there is none.
std::string LatestStepIn(const Folder& folder);
// The folder above, if this is a step that it points to or might. It may have the config.
std::string FindRunFolder(const std::string& folder);

}  // namespace dtensor::checkpoint
