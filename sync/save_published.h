#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/reshard.h"

#pragma GCC visibility push(default)

namespace dtensor {

struct SavedVersion {
  int64_t step;
  ReshardReport report;
};

// Writes the latest version of a publisher as Reshard would a checkpoint: in fixed memory, and
// whole or not at all. It waits up to `timeout` for one. `meet` is as the publisher's. Of
// `options.source` only the config is used, and `options.world` must be null.
absl::StatusOr<SavedVersion> SavePublished(
    const std::string& name, const std::string& meet, const std::string& destination,
    const ReshardOptions& options = {},
    std::chrono::milliseconds timeout = std::chrono::minutes(10));

}  // namespace dtensor

#pragma GCC visibility pop
