#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"

// The files of a source that are not its tensors.
namespace dtensor::checkpoint {

// `source` itself, or the folder of a file or a pattern.
std::string FolderOfSource(const std::string& source);

struct Companions {
  // All of a folder. Beside a file or a pattern, only configs and tokenizers.
  static absl::StatusOr<Companions> Of(const std::string& source, const Contents& contents);

  // Sorted by name.
  std::vector<Companion> files;
  // Version-control and cache files, other copies of the weights, and what can't be copied.
  std::vector<std::string> left_out;
};

// "model", or the name that an adapter's or a diffusion model's loader looks for.
std::string WeightsNameFor(const Contents& contents, const Companions& companions);

// Of those in a folder that a user might take for a part of the checkpoint.
void WarnOfUnreadWeights(const std::string& folder, Contents& contents);

}  // namespace dtensor::checkpoint
