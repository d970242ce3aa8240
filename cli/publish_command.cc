#include <atomic>
#include <csignal>
#include <ostream>
#include <thread>

#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/tensor_list.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/checkpoint_text.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/collectives/run_ranks.h"
#include "dtensor/sync/publisher.h"

namespace dtensor::cli {
namespace {

absl::StatusOr<Checkpoint> OpenTransformed(const Arguments& arguments) {
  const OpenOptions options = ReadOpenOptions(arguments);
  DT_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open(arguments.paths[0], options));
  if (arguments.transforms.empty()) return checkpoint;
  DT_ASSIGN_OR_RETURN(TensorList list, TensorList::Open(arguments.paths[0], options));
  DT_RETURN_IF_ERROR(list.Transform(arguments.transforms));
  return *list.Values();
}

// A second signal acts at once.
void WaitForInterruption(absl::FunctionRef<void()> when_ready) {
  static std::atomic<bool> is_interrupted = false;
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { is_interrupted = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  when_ready();
  while (!is_interrupted) std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

void PrintPublished(const Arguments& arguments, const Checkpoint& checkpoint, int64_t step,
                    std::ostream& out) {
  if (arguments.json) {
    JsonWriter json(out);
    json.BeginObject().Field("name", arguments.name).Field("step", step);
    json.Field("tensors", std::ssize(checkpoint.entries())).Field("bytes", BytesOf(checkpoint));
    json.End().Finish();
  } else {
    PrintLine("publishing",
              absl::StrCat(Quoted(arguments.name), ", step ", step, ": ", Summarise(checkpoint)),
              out);
  }
  out.flush();
}

}  // namespace

absl::Status PublishCommand(const Arguments& arguments, const Streams& streams) {
  DT_ASSIGN_OR_RETURN(const int64_t step, ParseInteger(arguments.step, "--step"));
  const absl::StatusOr<Checkpoint> checkpoint = OpenTransformed(arguments);
  DT_RETURN_IF_ERROR(
      DamageIsBadInput(checkpoint.ok() ? checkpoint->CheckWhole() : checkpoint.status()));
  PrintWarnings(*checkpoint, streams.err);
  absl::Status status;
  const auto serve = [&](World& world) {
    absl::StatusOr<Publisher> publisher = Publisher::Create(
        world, arguments.name, *checkpoint, {.meet = arguments.meet.value_or(""), .snapshots = 1});
    status = publisher.ok() ? publisher->Publish(step).status() : publisher.status();
    if (status.ok())
      WaitForInterruption([&] { PrintPublished(arguments, *checkpoint, step, streams.out); });
  };
  DT_RETURN_IF_ERROR(RunRanks(1, serve, {.mode = RunOptions::Mode::kThreads}));
  return DamageIsBadInput(status);
}

}  // namespace dtensor::cli
