#pragma once

#include "absl/status/statusor.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// Checks what one tensor of a plan file lists beyond its layouts: its steps, pieces and transfers.
// `plan` was made from those layouts. Returns whether the transfers, if any, are the plan's own.
absl::StatusOr<bool> CheckListedPlan(const JsonValue& tensor, const Plan& plan, int world_size);

}  // namespace dtensor
