#pragma once

#include "absl/status/status.h"
#include "dtensor/checkpoint/models/contents.h"

namespace dtensor::checkpoint {

// Compares the shapes with those that the config gives. A difference is an error in a tensor that
// is merged from chunks, or if the caller named the config, and otherwise a warning. So is a merge
// that can't be checked.
absl::Status CheckShapesAgainstConfig(Contents& contents);

}  // namespace dtensor::checkpoint
