#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/models/internal/model_config.h"
#include "dtensor/sync/internal/job.h"
#include "dtensor/sync/internal/manifest.h"

namespace dtensor::sync {

// Collective. Puts together what the ranks of a publisher hold. Where several sets of ranks each
// have all of a tensor, they must have the same `checksum_of` it, and one set publishes it.
absl::StatusOr<std::vector<Manifest::Entry>> DescribeTensors(
    const Job& job, const SyncTensors& tensors, const std::optional<std::string>& layout,
    const models::ModelConfig* config, absl::FunctionRef<uint32_t(const std::string&)> checksum_of);

}  // namespace dtensor::sync
