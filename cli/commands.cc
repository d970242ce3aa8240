#include "dtensor/cli/commands.h"

#include <new>
#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/error.h"

namespace dtensor::cli {
namespace {

absl::Status Dispatch(int argc, const char* const* argv, const Streams& streams,
                      int& exit_status) try {
  DT_ASSIGN_OR_RETURN(const Arguments arguments, ParseArguments(argc, argv));
  switch (arguments.command) {
    case Arguments::Command::kShow:
      return ShowCommand(arguments, streams);
    case Arguments::Command::kPlan:
      return PlanCommand(arguments, streams);
    case Arguments::Command::kRun:
      return RunCommand(arguments, streams);
    case Arguments::Command::kPublish:
      return PublishCommand(arguments, streams);
    case Arguments::Command::kPull:
    case Arguments::Command::kReshard:
      return ReshardCommand(arguments, streams);
    case Arguments::Command::kInspect:
      return InspectCommand(arguments, streams);
    case Arguments::Command::kVerify:
      return VerifyCommand(arguments, streams);
    case Arguments::Command::kPreset:
      return PresetCommand(arguments, streams);
    case Arguments::Command::kDiff: {
      DT_ASSIGN_OR_RETURN(exit_status, DiffCommand(arguments, streams));
      break;
    }
    case Arguments::Command::kLaunch: {
      DT_ASSIGN_OR_RETURN(exit_status, LaunchCommand(arguments, streams));
      break;
    }
    case Arguments::Command::kPrint:
      streams.out << arguments.text;
  }
  return absl::OkStatus();
} catch (const Error& error) {
  return error.status();
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("out of memory");
}

}  // namespace

int Main(int argc, const char* const* argv, const Streams& streams) {
  int exit_status = 0;
  absl::Status status = Dispatch(argc, argv, streams, exit_status);
  if (!streams.out.flush() && status.ok() && exit_status == 0) {
    status = absl::DataLossError("can't write to standard output");
  }
  if (status.ok()) return exit_status;
  // In one piece, since other ranks may be writing too.
  streams.err << "dtensor: " + Escaped(status.message()) + "\n";
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace dtensor::cli
