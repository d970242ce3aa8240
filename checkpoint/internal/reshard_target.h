#pragma once

#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/reshard.h"

namespace dtensor::checkpoint {

// A checkpoint's path, or tensors that are in no files.
using ReshardSource = std::variant<std::string, Contents>;

// What a reshard is to write. The items are transformed, have their target layouts, and can all be
// held by the format.
struct ReshardTarget {
  static absl::StatusOr<ReshardTarget> Decide(const ReshardSource& source,
                                              const std::string& destination,
                                              const ReshardOptions& options);

  Contents contents;
  // Whether the destination is one safetensors file.
  bool is_file;
  std::vector<Companion> companions;
  // It has the formats, the tensors and what is left out.
  ReshardReport report;
};

absl::StatusOr<ReshardReport> ReshardFrom(const ReshardSource& source,
                                          const std::string& destination,
                                          const ReshardOptions& options);

}  // namespace dtensor::checkpoint
