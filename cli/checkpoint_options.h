#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/cli/arguments.h"
#include "dtensor/cli/progress_bar.h"

// What the commands on checkpoints have in common.
namespace dtensor::cli {

inline OpenOptions ReadOpenOptions(const Arguments& arguments) {
  return {arguments.from, arguments.config, arguments.partial, arguments.first_replica};
}

// `bar` must outlive the result.
absl::StatusOr<StreamingOptions> ReadStreamingOptions(const Arguments& arguments, ProgressBar& bar);

// To every command but verify, a damaged checkpoint is bad input.
absl::Status DamageIsBadInput(const absl::Status& status);

void PrintWarning(const std::string& warning, std::ostream& err);
// With columns lined up.
void PrintTable(const std::vector<std::vector<std::string>>& rows, std::ostream& out);

}  // namespace dtensor::cli
