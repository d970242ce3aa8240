#include "dtensor/cli/commands.h"

#include <new>
#include <ostream>

#include "dtensor/tensor/error.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::cli {
namespace {

absl::Status Dispatch(int argc, const char* const* argv, const Streams& streams) try {
  DT_ASSIGN_OR_RETURN(const Arguments arguments, ParseArguments(argc, argv));
  switch (arguments.command) {
    case Arguments::Command::kShow:
      return ShowCommand(arguments, streams);
    case Arguments::Command::kPlan:
      return PlanCommand(arguments, streams);
    case Arguments::Command::kRun:
      return RunCommand(arguments, streams);
    case Arguments::Command::kHelp:
      streams.out << arguments.help;
  }
  return absl::OkStatus();
} catch (const Error& error) {
  return error.status();
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("out of memory");
}

}  // namespace

int Main(int argc, const char* const* argv, const Streams& streams) {
  absl::Status status = Dispatch(argc, argv, streams);
  if (!streams.out.flush() && status.ok()) {
    status = absl::DataLossError("can't write to standard output");
  }
  if (status.ok()) return 0;
  streams.err << "dtensor: " << Escaped(status.message()) << '\n';
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace dtensor::cli
