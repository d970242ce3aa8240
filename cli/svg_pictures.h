#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor::cli {

struct TitledLayout {
  std::string title;
  BoundLayout layout;
};

// Draws who holds what, to scale.
std::string LayoutsAsSvg(const std::vector<TitledLayout>& layouts);

// For each kind of tensor and each step, draws the layout before, the traffic between ranks, and
// the layout after.
absl::StatusOr<std::string> PlanAsSvg(const PlanFile& moves, const PlanReport& report);

}  // namespace dtensor::cli
