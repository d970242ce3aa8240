#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <ostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/rank_process.h"
#include "dtensor/cli/rank_run.h"
#include "dtensor/collectives/join.h"
#include "dtensor/collectives/launcher.h"
#include "dtensor/collectives/run_ranks.h"

namespace dtensor::cli {
namespace {

constexpr int kMostRepeats = 10'000'000;

absl::StatusOr<RunOptions> ReadRunOptions(const Arguments& arguments) {
  RunOptions options{.world = {.share_gpus = arguments.share_gpus},
                     .grace_period = std::chrono::seconds(1)};
  if (arguments.backend == "threads") {
    options.mode = RunOptions::Mode::kThreads;
  } else if (const auto backend = ParseBackend(arguments.backend.value_or("shm")); backend.ok()) {
    options.backend = *backend;
  } else {
    return Invalid("unknown backend ", Quoted(*arguments.backend),
                   "; use shm, threads, ucx, mpi or nccl");
  }
  DT_RETURN_IF_ERROR(
      ReadOption("--timeout", arguments.timeout, ParseTimeout, options.world.timeout));
  return options;
}

// The kernel would rather kill a process, and perhaps not one of ours, than refuse it shared
// memory.
absl::Status CheckItFits(const PlanFile& moves) {
  if (moves.world_size() > kMaxLocalRanks) {
    return Invalid("the layouts need ", moves.world_size(), " ranks, and run starts at most ",
                   kMaxLocalRanks, "; use smaller meshes, or dtensor plan");
  }
  double bytes = 0;
  for (const Plan& plan : moves.plans) {
    for (const BoundLayout* layout : {&plan.from(), &plan.to()}) {
      // A Partial result is checked through a reduced copy.
      const int copies = layout == &plan.to() && layout->layout().reduction() ? 2 : 1;
      for (const int rank : layout->layout().ranks()) {
        bytes += static_cast<double>(NumElements(layout->LocalShape(rank)) * SizeOf(plan.dtype()) *
                                     copies);
      }
    }
  }
  if (bytes <= static_cast<double>(PhysicalMemoryBytes())) return absl::OkStatus();
  return Invalid("the ranks' tensors need ",
                 FormatBytes(static_cast<int64_t>(std::min(bytes, 0x1p62))),
                 ", and this machine has ", FormatBytes(PhysicalMemoryBytes()),
                 "; use smaller tensors or fewer replicas, or dtensor plan");
}

// Rank files that this run won't replace are left alone, with a note.
absl::Status PrepareDump(const std::string& folder, Workload& workload) {
  if (std::ranges::count(workload.moves.names, "__metadata__") > 0) {
    return Invalid(
        "--dump: safetensors keeps the name '__metadata__' for itself; rename that tensor");
  }
  if (folder.starts_with("s3:")) return Invalid("--dump: name a folder on a disk");
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    return Invalid("--dump: can't create ", Quoted(folder), ": ", error.message(),
                   "; name a folder that you can write to");
  for (int rank = 0; rank < kMaxLocalRanks; ++rank) {
    const auto writes = [&](const Plan& plan) { return plan.to().layout().mesh().Contains(rank); };
    if (std::filesystem::exists(DumpPath(folder, rank), error) &&
        std::ranges::none_of(workload.moves.plans, writes)) {
      workload.notes.push_back(Quoted(DumpPath(folder, rank)) +
                               " is not from this run, and was left in place");
    }
  }
  return absl::OkStatus();
}

void PrintOutcome(const Outcome& outcome, const Job& job, const PlanSummary& summary,
                  std::string_view backend, bool as_json, std::ostream& out) {
  const PlanFile& moves = job.workload.moves;
  const bool verified = outcome.difference[0] == '\0';
  const bool has_network = backend == "mpi" || backend == "ucx";
  double result_bytes = 0;
  for (const Plan& plan : moves.plans) {
    for (const int rank : plan.to().layout().ranks()) {
      if (!plan.is_identity()) {
        result_bytes +=
            static_cast<double>(NumElements(plan.to().LocalShape(rank)) * SizeOf(plan.dtype()));
      }
    }
  }
  const auto rate = [&](double bytes) {
    return bytes / std::max(outcome.median_seconds, 1e-9) / 1e9;
  };
  if (as_json) {
    JsonWriter json(out);
    json.BeginObject()
        .Field("verified", verified)
        .Field("bytes_received", outcome.bytes_received)
        .Key("lower_bound");
    summary.lower_bound ? json.Integer(*summary.lower_bound) : json.Null();
    json.Field("median_us", outcome.median_seconds * 1e6)
        .Field("gb_per_s", rate(static_cast<double>(outcome.bytes_received)));
    json.Field("synchronizations", outcome.synchronizations).Field("ranks", moves.world_size());
    json.Field("backend", backend);
    if (has_network) json.Field("cross_host_bytes", outcome.cross_host_bytes);
    json.End().Finish();
    return;
  }
  PrintLine("verified",
            verified
                ? absl::StrCat("yes: every element of ", Counted(std::ssize(moves.plans), "tensor"),
                               " on ", Counted(moves.world_size(), "rank"), " (", backend, ")")
                : "NO",
            out);
  PrintLine("bytes received", BesideBound(outcome.bytes_received, summary), out);
  if (has_network)
    PrintLine("through " + absl::AsciiStrToUpper(backend), FormatBytes(outcome.cross_host_bytes),
              out);
  PrintLine("time",
            absl::StrCat(FormatSeconds(outcome.median_seconds), ", median of ", job.repeats,
                         " on the slowest rank"),
            out);
  PrintLine("speed",
            absl::StrFormat("%.3g GB/s received, %.3g GB/s of results written",
                            rate(static_cast<double>(outcome.bytes_received)), rate(result_bytes)),
            out);
}

absl::StatusOr<PlanSummary> PrintPlan(const Workload& workload, bool as_json,
                                      const Streams& streams) {
  DT_ASSIGN_OR_RETURN(const PlanReport report, PlanReport::Create(workload.moves.plans));
  if (!as_json) PrintSteps(workload.moves, report, {}, streams.out);
  PrintNotes(workload.notes, as_json ? streams.err : streams.out);
  if (!as_json) streams.out << '\n' << std::flush;
  return report.summary;
}

absl::Status StatusOf(const Outcome& outcome) {
  return outcome.difference[0] == '\0' ? absl::OkStatus() : absl::DataLossError(outcome.difference);
}

absl::Status StartRanks(const Job& job, const RunOptions& options, const Arguments& arguments,
                        const Streams& streams) {
  struct Shared {
    bool has_begun;
    Outcome outcome;
  };
  DT_ASSIGN_OR_RETURN(const PlanSummary summary, PrintPlan(job.workload, arguments.json, streams));
  void* mapped =
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return absl::ResourceExhaustedError("out of memory");
  const std::shared_ptr<Shared> shared(static_cast<Shared*>(mapped),
                                       [](Shared* own) { munmap(own, sizeof(Shared)); });
  const auto body = [&](World& world) {
    if (world.rank() == 0) shared->has_begun = true;
    DT_ASSIGN_OR_RETURN(const Outcome outcome, RunJob(world, job));
    if (world.rank() == 0) shared->outcome = outcome;
    return absl::OkStatus();
  };
  const absl::Status status = RunRanks(job.workload.moves.world_size(), body, options);
  // The input has been checked, so whatever goes wrong once the ranks have begun is a failure.
  if (!status.ok()) return shared->has_begun ? absl::AbortedError(status.message()) : status;
  const bool has_threads = options.mode == RunOptions::Mode::kThreads;
  PrintOutcome(shared->outcome, job, summary, has_threads ? "threads" : ToString(options.backend),
               arguments.json, streams.out);
  return StatusOf(shared->outcome);
}

// Replaces this process with mpirun, which runs the same command on every rank.
absl::Status StartMpirun(int ranks, const Arguments& arguments) {
  constexpr const char* kMark = "DTENSOR_STARTED_MPIRUN";
  const std::string advice =
      absl::StrCat("; start it yourself, as mpirun -n ", ranks, " dtensor run ...");
  if (EnvironmentVariable(kMark))
    return Invalid("this mpirun is of a kind that is not known", advice);
  setenv(kMark, "1", 1);
  // Open MPI's settings for ranks on one machine. The caller's own come first.
  for (const auto [name, value] : {std::pair{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                   {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                   {"OMPI_MCA_pml", "ob1"},
                                   {"OMPI_MCA_btl", "self,sm"},
                                   {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
                                   {"PRTE_MCA_hwloc_default_binding_policy", "none"}}) {
    setenv(name, value, /*overwrite=*/0);
  }
  std::vector<std::string> words = {DTENSOR_MPIRUN, "-n", absl::StrCat(ranks),
                                    std::filesystem::read_symlink("/proc/self/exe")};
  words.insert(words.end(), arguments.line.begin() + 1, arguments.line.end());
  execv(words[0].c_str(), ArgumentVector(words).data());
  words[0] = "mpirun";
  execvp(words[0].c_str(), ArgumentVector(words).data());
  return Invalid("can't run mpirun: ", std::strerror(errno), advice);
}

// As one of the ranks that a launcher has started. Rank 0 prints.
absl::Status JoinRanks(Workload& workload, const Job& job, const RunOptions& options,
                       const Arguments& arguments, const Streams& streams) {
  JoinOptions joining{.world = options.world, .announce = false};
  if (arguments.backend) joining.backend = options.backend;
  DT_ASSIGN_OR_RETURN(const std::unique_ptr<World> world, JoinWorld(joining));
  workload.moves.options.hosts = world->hosts();
  DT_RETURN_IF_ERROR(Replan(workload.moves));
  std::ostream nowhere(nullptr);
  const Streams own = world->rank() == 0 ? streams : Streams{nowhere, nowhere};
  own.err << "dtensor: " + world->ToString() + "\n";
  DT_ASSIGN_OR_RETURN(const PlanSummary summary, PrintPlan(workload, arguments.json, own));
  const absl::StatusOr<Outcome> outcome = RunJob(*world, job);
  if (!outcome.ok()) return absl::AbortedError(outcome.status().message());
  PrintOutcome(*outcome, job, summary, ToString(world->backend()), arguments.json, own.out);
  own.out.flush();
  return world->rank() == 0 ? StatusOf(*outcome) : absl::OkStatus();
}

}  // namespace

absl::Status RunCommand(const Arguments& arguments, const Streams& streams) {
  DT_ASSIGN_OR_RETURN(RunOptions options, ReadRunOptions(arguments));
  DT_ASSIGN_OR_RETURN(const int repeats,
                      ParseInRange("--repeat", arguments.repeat, 1, kMostRepeats));
  DT_ASSIGN_OR_RETURN(Workload workload, Workload::Load(arguments));
  DT_ASSIGN_OR_RETURN(const Launcher launcher, Launcher::Detect(EnvironmentVariable));
  const int ranks = workload.moves.world_size();
  // One task of srun is usually a shell, in which this command starts its own ranks.
  const bool is_launched = launcher.size > 1 || launcher.kind == Launcher::Kind::kMpirun;
  if (is_launched && launcher.size < ranks) {
    return Invalid("the layouts need ", ranks, " ranks, and ", launcher.name(), " started ",
                   launcher.size);
  }
  if (is_launched && options.mode == RunOptions::Mode::kThreads) {
    return Invalid("threads are started by this command; run it without ", launcher.name());
  }
  if (!is_launched) DT_RETURN_IF_ERROR(CheckItFits(workload.moves));
  if (arguments.dump) DT_RETURN_IF_ERROR(PrepareDump(*arguments.dump, workload));
  options.world.hosts = workload.moves.options.hosts;
  options.world.memory_budget = workload.moves.options.memory_budget;

  const Job job{workload, repeats, arguments.dump};
  if (is_launched) return JoinRanks(workload, job, options, arguments, streams);
  if (options.backend == Backend::kMpi) return StartMpirun(ranks, arguments);
  return StartRanks(job, options, arguments, streams);
}

}  // namespace dtensor::cli
