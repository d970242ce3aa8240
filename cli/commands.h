#pragma once

#include <iosfwd>

#include "absl/status/status.h"
#include "dtensor/cli/arguments.h"

namespace dtensor::cli {

struct Streams {
  std::ostream& out;
  std::ostream& err;
  // Whether `out` is a terminal that takes colour.
  bool colour = false;
  bool err_is_terminal = false;
};

// Runs a command line, and returns its exit status: 0 done, 1 failed or different, 2 bad input.
int Main(int argc, const char* const* argv, const Streams& streams);

// Bad input, and nothing else, is an InvalidArgument.
absl::Status ShowCommand(const Arguments& arguments, const Streams& streams);
absl::Status PlanCommand(const Arguments& arguments, const Streams& streams);
absl::Status RunCommand(const Arguments& arguments, const Streams& streams);
// And pull, which reshards from a publisher.
absl::Status ReshardCommand(const Arguments& arguments, const Streams& streams);
absl::Status InspectCommand(const Arguments& arguments, const Streams& streams);
absl::Status VerifyCommand(const Arguments& arguments, const Streams& streams);
absl::Status PresetCommand(const Arguments& arguments, const Streams& streams);
absl::Status PublishCommand(const Arguments& arguments, const Streams& streams);
// Returns 1 if they differ.
absl::StatusOr<int> DiffCommand(const Arguments& arguments, const Streams& streams);
// Returns the exit status of the first rank to fail, or 0.
absl::StatusOr<int> LaunchCommand(const Arguments& arguments, const Streams& streams);

}  // namespace dtensor::cli
