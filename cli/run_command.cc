#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <ostream>

#include "absl/strings/str_format.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/quantities.h"
#include "dtensor/cli/source_values.h"
#include "dtensor/cli/workload.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/run_ranks.h"
#include "dtensor/placement/json_writer.h"
#include "dtensor/tensor/pool_allocator.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::cli {
namespace {

constexpr int64_t kMostRepeats = 10'000'000;

struct Job {
  const Workload& workload;
  int64_t repeats;
  Arguments::Value dump;
};

// What a rank tells the command, through memory that they share.
struct Outcome {
  int64_t bytes_received;
  int64_t synchronisations;
  // Of the slowest rank.
  double median_seconds;
  // Empty if every element was right.
  char difference[1000];
};

std::string DumpPath(const std::string& folder, int rank) {
  return absl::StrFormat("%s/rank-%05d.safetensors", folder, rank);
}

// Leaves the values as they are, but owned by this core's cache, as after computing them.
void Rewrite(const Tensor& tensor) {
  volatile std::byte* bytes = tensor.bytes();
  const int64_t count = tensor.num_bytes();
  for (int64_t at = 0; at < count; at += 64) bytes[at] = static_cast<std::byte>(bytes[at]);
}

// One rank's part of the run.
class RankRun {
 public:
  RankRun(World& world, const Job& job, Outcome& outcome)
      : world_(world), job_(job), moves_(job.workload.moves), outcome_(outcome) {}

  absl::Status Run() {
    DT_RETURN_IF_ERROR(MakeSources());
    // The first call plans and faults pages in. It is checked and counted, but not timed.
    const CommunicatorStats before = world_.stats();
    DT_ASSIGN_OR_RETURN(results_, Redistribute(sources_, targets_));
    outcome_.bytes_received = world_.stats().bytes_received - before.bytes_received;
    outcome_.synchronisations = world_.stats().synchronisations - before.synchronisations;
    DT_RETURN_IF_ERROR(Verify());

    const Tensor times = Tensor::Empty({job_.repeats}, DType::kF64);
    const absl::Span<double> seconds(times.data<double>(), job_.repeats);
    for (double& time : seconds) {
      DT_ASSIGN_OR_RETURN(time, TimeOneCall(/*is_last=*/&time == &seconds.back()));
    }
    DT_RETURN_IF_ERROR(Verify());
    DT_RETURN_IF_ERROR(AllReduceInPlace(world_, world_.ranks(), times, Reduction::kMax));
    std::ranges::sort(seconds);
    outcome_.median_seconds = (seconds[(job_.repeats - 1) / 2] + seconds[job_.repeats / 2]) / 2;
    return job_.dump ? Dump(*job_.dump) : absl::OkStatus();
  }

 private:
  absl::Status MakeSources() {
    const std::optional<SafetensorsFile>& file = job_.workload.file;
    for (size_t i = 0; i < moves_.plans.size(); ++i) {
      const Plan& plan = moves_.plans[i];
      DT_ASSIGN_OR_RETURN(DTensor source, DTensor::Empty(world_, plan.from().shape(), plan.dtype(),
                                                         plan.from().layout()));
      DT_RETURN_IF_ERROR(
          values_.emplace_back(moves_.names[i], plan, file ? &*file : nullptr).Fill(source));
      sources_.push_back(std::move(source));
      targets_.push_back(plan.to().layout());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> TimeOneCall(bool is_last) {
    // The next results reuse this memory, where the right values would hide a missing write.
    for (size_t i = 0; is_last && i < results_.size(); ++i) {
      const Tensor& local = results_[i].local();
      if (!MayOverlap(local, sources_[i].local())) {
        std::memset(local.bytes(), 0xa5, local.num_bytes());
      }
    }
    results_.clear();
    for (const DTensor& source : sources_) Rewrite(source.local());
    DT_RETURN_IF_ERROR(Barrier(world_, world_.ranks()));
    const auto start = std::chrono::steady_clock::now();
    if (sources_.size() == 1) {
      DT_ASSIGN_OR_RETURN(DTensor result, sources_.front().Redistribute(targets_.front()));
      results_.push_back(std::move(result));
    } else {
      DT_ASSIGN_OR_RETURN(results_, Redistribute(sources_, targets_));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    // Or a rank that is done would take a core from one that isn't, for its untimed work.
    DT_RETURN_IF_ERROR(Barrier(world_, world_.ranks()));
    return elapsed.count();
  }

  absl::Status Verify() {
    for (size_t i = 0; i < results_.size(); ++i) {
      DT_ASSIGN_OR_RETURN(const std::optional<std::string> difference,
                          values_[i].FindDifference(results_[i]));
      if (difference && outcome_.difference[0] == '\0') {
        difference->copy(outcome_.difference, sizeof(outcome_.difference) - 1);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Dump(const std::string& folder) const {
    std::vector<NamedTensor> held;
    for (size_t i = 0; i < results_.size(); ++i) {
      if (results_[i].layout().mesh().Contains(world_.rank())) {
        held.push_back({moves_.names[i], results_[i].local()});
      }
    }
    return held.empty() ? absl::OkStatus()
                        : WriteSafetensors(DumpPath(folder, world_.rank()), held);
  }

  World& world_;
  const Job& job_;
  const PlanFile& moves_;
  Outcome& outcome_;
  std::vector<SourceValues> values_;
  std::vector<DTensor> sources_;
  std::vector<Layout> targets_;
  std::vector<DTensor> results_;
};

absl::StatusOr<RunOptions> ReadRunOptions(const Arguments& arguments) {
  RunOptions options{.grace_period = std::chrono::seconds(1)};
  if (arguments.backend == "threads") {
    options.mode = RunOptions::Mode::kThreads;
  } else if (arguments.backend != "shm") {
    const bool is_known = arguments.backend == "mpi" || arguments.backend == "nccl";
    return Invalid(is_known ? "this build has no backend " : "unknown backend ",
                   Quoted(arguments.backend), "; use shm or threads");
  }
  if (arguments.timeout) {
    DT_ASSIGN_OR_RETURN(const double seconds,
                        WithContext(ParseSeconds(*arguments.timeout), "--timeout"));
    if (seconds == 0) return Invalid("--timeout is 0; give the ranks some time, like 30s");
    options.world.timeout =
        std::chrono::milliseconds(static_cast<int64_t>(std::ceil(seconds * 1000)));
  }
  return options;
}

// The kernel would rather kill a process, and perhaps not one of ours, than refuse it shared
// memory.
absl::Status CheckItFits(const PlanFile& moves) {
  if (moves.world_size() > kMostLocalRanks) {
    return Invalid("the layouts need ", moves.world_size(), " ranks, and run starts at most ",
                   kMostLocalRanks, "; use smaller meshes, or dtensor plan");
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
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    return Invalid("--dump: can't create ", Quoted(folder), ": ", error.message(),
                   "; name a folder that you can write to");
  for (int rank = 0; rank < kMostLocalRanks; ++rank) {
    const auto writes = [&](const Plan& plan) { return plan.to().layout().mesh().Contains(rank); };
    if (std::filesystem::exists(DumpPath(folder, rank), error) &&
        std::ranges::none_of(workload.moves.plans, writes)) {
      workload.notes.push_back(Quoted(DumpPath(folder, rank)) +
                               " is not from this run, and was left in place");
    }
  }
  return absl::OkStatus();
}

// All ranks' outcomes as one.
absl::StatusOr<Outcome> RunOnRanks(const Job& job, const RunOptions& options) {
  const int ranks = job.workload.moves.world_size();
  const size_t bytes = ranks * sizeof(Outcome);
  void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return absl::ResourceExhaustedError("out of memory");
  const std::shared_ptr<Outcome[]> outcomes(static_cast<Outcome*>(shared),
                                            [bytes](Outcome* mapped) { munmap(mapped, bytes); });
  const absl::Status status = RunRanks(
      ranks, [&](World& world) { return RankRun(world, job, outcomes[world.rank()]).Run(); },
      options);
  // The input has been checked, so whatever went wrong is a failure of the run.
  if (!status.ok()) return absl::AbortedError(status.message());
  Outcome all = outcomes[0];
  for (int rank = 1; rank < ranks; ++rank) {
    all.bytes_received += outcomes[rank].bytes_received;
    all.synchronisations = std::max(all.synchronisations, outcomes[rank].synchronisations);
    if (all.difference[0] == '\0') std::ranges::copy(outcomes[rank].difference, all.difference);
  }
  return all;
}

void PrintOutcome(const Outcome& outcome, const Job& job, const PlanSummary& summary,
                  const Arguments& arguments, std::ostream& out) {
  const PlanFile& moves = job.workload.moves;
  const bool verified = outcome.difference[0] == '\0';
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
  if (arguments.json) {
    JsonWriter json(out);
    json.BeginObject()
        .Key("verified")
        .Bool(verified)
        .Key("bytes_received")
        .Integer(outcome.bytes_received)
        .Key("lower_bound");
    summary.lower_bound ? json.Integer(*summary.lower_bound) : json.Null();
    json.Key("median_us")
        .Number(outcome.median_seconds * 1e6)
        .Key("gb_per_s")
        .Number(rate(static_cast<double>(outcome.bytes_received)));
    json.Key("synchronisations")
        .Integer(outcome.synchronisations)
        .Key("ranks")
        .Integer(moves.world_size());
    json.Key("backend").String(arguments.backend).End().Finish();
    return;
  }
  PrintLine(
      "verified",
      verified
          ? absl::StrCat("yes: every element of ", Counted(std::ssize(moves.plans), "tensor"),
                         " on ", Counted(moves.world_size(), "rank"), " (", arguments.backend, ")")
          : "NO",
      out);
  PrintLine("bytes received", BesideBound(outcome.bytes_received, summary), out);
  PrintLine("time",
            absl::StrCat(FormatSeconds(outcome.median_seconds), ", median of ", job.repeats,
                         " on the slowest rank"),
            out);
  PrintLine("speed",
            absl::StrFormat("%.3g GB/s received, %.3g GB/s of results written",
                            rate(static_cast<double>(outcome.bytes_received)), rate(result_bytes)),
            out);
}

}  // namespace

absl::Status RunCommand(const Arguments& arguments, const Streams& streams) {
  DT_ASSIGN_OR_RETURN(RunOptions options, ReadRunOptions(arguments));
  DT_ASSIGN_OR_RETURN(const int64_t repeats, ParseInteger(arguments.repeat, "--repeat"));
  if (repeats < 1 || repeats > kMostRepeats) {
    return Invalid("--repeat ", repeats, " is out of range; use 1 to ", kMostRepeats);
  }
  DT_ASSIGN_OR_RETURN(Workload workload, Workload::Load(arguments));
  DT_RETURN_IF_ERROR(CheckItFits(workload.moves));
  DT_ASSIGN_OR_RETURN(const PlanReport report, PlanReport::Create(workload.moves.plans));
  if (arguments.dump) DT_RETURN_IF_ERROR(PrepareDump(*arguments.dump, workload));
  options.world.hosts = workload.moves.options.hosts;
  options.world.memory_budget = workload.moves.options.memory_budget;

  if (!arguments.json) PrintSteps(workload.moves, report, {}, streams.out);
  PrintNotes(workload.notes, arguments.json ? streams.err : streams.out);
  if (!arguments.json) streams.out << '\n' << std::flush;
  const Job job{workload, repeats, arguments.dump};
  DT_ASSIGN_OR_RETURN(const Outcome outcome, RunOnRanks(job, options));
  PrintOutcome(outcome, job, report.summary, arguments, streams.out);
  return outcome.difference[0] == '\0' ? absl::OkStatus() : absl::DataLossError(outcome.difference);
}

}  // namespace dtensor::cli
