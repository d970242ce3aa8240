#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/redistribute/plan.h"
#include "dtensor/redistribute/plan_report.h"

#pragma GCC visibility push(default)

namespace dtensor {

// The plans of named tensors, as they are stored. docs/plans.md describes the format.
struct PlanFile {
  static constexpr int kVersion = 1;

  struct WriteOptions {
    // Adds this rank's split sizes to each all-to-all-single.
    std::optional<int> rank = std::nullopt;
    // Adds every piece and every transfer: enough for another tool to carry the plan out.
    bool transfers = false;
  };

  // Checks the layouts, and any transfers that the file lists, and plans again from the layouts and
  // options. So a file stays valid when a later planner finds other routes.
  static absl::StatusOr<PlanFile> Parse(std::string_view text);
  static absl::StatusOr<PlanFile> Load(const std::string& path);

  // `report` is of `plans`. Equal arguments give equal bytes.
  void Write(const PlanReport& report, const WriteOptions& write_options, std::ostream& out) const;

  // One more than the highest rank in any plan.
  int world_size() const;

  // What every plan was made with.
  PlanOptions options;

  std::vector<std::string> names;
  std::vector<Plan> plans;
  // As JSON: the steps that make these tensors from a checkpoint's.
  std::vector<std::string> transforms = {};
  // Set by Parse if the file's transfers are valid, but not the ones that `plans` make.
  bool lists_other_transfers = false;
};

}  // namespace dtensor

#pragma GCC visibility pop
