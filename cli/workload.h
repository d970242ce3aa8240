#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/tensor_list.h"
#include "dtensor/cli/arguments.h"

namespace dtensor::cli {

// What `plan` and `run` work on.
struct Workload {
  static absl::StatusOr<Workload> Load(const Arguments& arguments);

  PlanFile moves;
  // Where the values are, if there are any.
  std::optional<Checkpoint> file;
  std::vector<std::string> notes;
};

// Those of --shape or --tensors.
absl::StatusOr<TensorList> ReadTensors(const Arguments& arguments);
// Plans the same moves again, after a change to their options.
absl::Status Replan(PlanFile& moves);

// Notes are part of the result as text, and go to standard error beside JSON.
void PrintNotes(const std::vector<std::string>& notes, std::ostream& out);

}  // namespace dtensor::cli
