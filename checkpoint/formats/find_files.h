#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::checkpoint {

// The files that make up a checkpoint, recognised by their names.
struct FoundFiles {
  enum class Kind : uint8_t { kFiles, kShards, kIndex, kDcp, kRanks };

  // `path` is a folder, a file or a pattern. With `has_layout`, each rank may have any folder.
  static absl::StatusOr<FoundFiles> At(const std::string& path, bool has_layout);

  Kind kind;
  // The files of tensors, or else those that list them.
  std::vector<std::string> paths;
  // Whether they have a name that libraries give to a whole model.
  bool has_usual_name = false;
};

bool IsFolder(const std::string& path);
// The files of a folder whose endings are those of weights.
std::vector<std::string> WeightsIn(const std::string& folder);

}  // namespace dtensor::checkpoint
