#include "dtensor/cli/commands.h"

#include <new>
#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/error.h"

namespace dtensor::cli {
namespace {

constexpr std::pair<std::string_view, absl::Status (*)(const Arguments&, const Streams&)>
    kRunners[] = {
        {"show", ShowCommand},       {"plan", PlanCommand},     {"run", RunCommand},
        {"reshard", ReshardCommand}, {"pull", ReshardCommand},  {"publish", PublishCommand},
        {"inspect", InspectCommand}, {"verify", VerifyCommand}, {"preset", PresetCommand}};

// Returns the exit status.
absl::StatusOr<int> Dispatch(int argc, const char* const* argv, const Streams& streams) try {
  DT_ASSIGN_OR_RETURN(const Arguments arguments, ParseArguments(argc, argv));
  if (arguments.command == "diff") return DiffCommand(arguments, streams);
  if (arguments.command == "launch") return LaunchCommand(arguments, streams);
  for (const auto& [name, run] : kRunners) {
    if (arguments.command == name) DT_RETURN_IF_ERROR(run(arguments, streams));
  }
  streams.out << arguments.text;
  return 0;
} catch (const Error& error) {
  return error.status();
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("out of memory");
}

}  // namespace

int Main(int argc, const char* const* argv, const Streams& streams) {
  absl::StatusOr<int> exit_status = Dispatch(argc, argv, streams);
  if (!streams.out.flush() && exit_status.value_or(1) == 0)
    exit_status = Damaged("can't write to standard output");
  if (exit_status.ok()) return *exit_status;
  // In one piece, since other ranks may be writing too.
  streams.err << "dtensor: " + Escaped(exit_status.status().message()) + "\n";
  return absl::IsInvalidArgument(exit_status.status()) ? 2 : 1;
}

}  // namespace dtensor::cli
