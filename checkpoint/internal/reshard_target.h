#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/reshard.h"

namespace dtensor::checkpoint {

// What a reshard is to write. The items are transformed, have their target layouts, and can all be
// held by the format.
struct ReshardTarget {
  static absl::StatusOr<ReshardTarget> Decide(const std::string& source,
                                              const std::string& destination,
                                              const ReshardOptions& options);

  Contents contents;
  // Whether the destination is one safetensors file.
  bool is_file;
  std::vector<Companion> companions;
  // It has the formats, the tensors and what is left out.
  ReshardReport report;
};

}  // namespace dtensor::checkpoint
