#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor::cli {

struct TitledLayout {
  std::string title;
  BoundLayout layout;
};

// Draws who holds what, to scale.
absl::Status WriteLayoutsSvg(const std::vector<TitledLayout>& layouts, const std::string& path);

// For each kind of tensor and each step, draws the layout before, the traffic between ranks, and
// the layout after.
absl::Status WritePlanSvg(const PlanFile& moves, const PlanReport& report, const std::string& path);

}  // namespace dtensor::cli
