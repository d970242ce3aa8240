#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"

namespace dtensor::checkpoint {

using Paths = std::vector<std::string>;

// The entries of a folder, sorted. It is empty if they can't be listed.
class Folder {
 public:
  explicit Folder(const std::string& path);

  const std::string& path() const { return path_; }
  const absl::Status& status() const { return status_; }
  const Paths& folders() const { return folders_; }

  Paths Find(FilePatterns patterns) const;
  Paths FindWeights(FilePatterns patterns = {"*.safetensors", "*.bin", "*.pt", "*.pth",
                                             "*.ckpt"}) const;

 private:
  std::string path_;
  absl::Status status_;
  Paths files_;
  Paths folders_;
};

}  // namespace dtensor::checkpoint
