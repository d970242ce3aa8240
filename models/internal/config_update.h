#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// The vocabulary before it was padded, which a trim goes back to.
inline constexpr const char* kUnpaddedVocabularyKey = "unpadded_vocab_size";

// What casts have done.
struct CastLog {
  std::set<DType> targets;
  // The weights whose scales were applied.
  std::vector<std::string> dequantised;
};

// Makes the config true of the items after casts, pads and trims. Where none can be, that is noted
// in `model.stale_config`.
absl::Status UpdateConfig(const CastLog& casts, Model& model);

}  // namespace dtensor::models
