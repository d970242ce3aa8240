#pragma once

#include "dtensor/checkpoint/internal/output_job.h"
#include "dtensor/checkpoint/reshard.h"

namespace dtensor::checkpoint {

// Collective. Writes all of `contents` as `job` has laid it out, on a disk or on S3, and puts it in
// place. With a `name`, which must change with the source and the options, it goes on from an
// earlier run.
absl::Status RunReshard(const Contents& contents, OutputJob& job, const std::string& name,
                        const ReshardOptions& options);

}  // namespace dtensor::checkpoint
