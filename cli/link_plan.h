#pragma once

#include "dtensor/cli/commands.h"
#include "dtensor/redistribute/plan_report.h"

namespace dtensor::cli {

// `plan --sync`.
absl::Status PlanLink(const Arguments& arguments, const CostModel& costs, const Streams& streams);

}  // namespace dtensor::cli
