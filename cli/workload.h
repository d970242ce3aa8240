#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/cli/arguments.h"

#include "dtensor/redistribute/plan_file.h"

namespace dtensor::cli {

// What `plan` and `run` work on.
struct Workload {
  static absl::StatusOr<Workload> Load(const Arguments& arguments);

  PlanFile moves;
  // Where the values are, if there are any.
  std::optional<Checkpoint> file;
  std::vector<std::string> notes;
};

// Notes are part of the result as text, and go to standard error beside JSON.
void PrintNotes(const std::vector<std::string>& notes, std::ostream& out);

}  // namespace dtensor::cli
