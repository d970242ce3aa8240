#include "dtensor/cli/rank_run.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/files.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/cli/source_values.h"
#include "dtensor/collectives/collectives.h"

namespace dtensor::cli {
namespace {

// Leaves the values as they are, but owned by this core's cache, as after computing them.
void Rewrite(const Tensor& tensor) {
  if (!tensor.device().is_cpu()) return;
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
    outcome_.cross_host_bytes = world_.stats().cross_host_bytes - before.cross_host_bytes;
    outcome_.synchronizations = world_.stats().synchronizations - before.synchronizations;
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
    const std::optional<Checkpoint>& file = job_.workload.file;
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
      if (MayOverlap(local, sources_[i].local())) continue;
      Tensor(local.storage(), {local.num_bytes()}, DType::kU8).Fill(0xa5);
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
    if (!world_.device().is_cpu()) DT_RETURN_IF_ERROR(world_.Synchronize());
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
        held.push_back({moves_.names[i], results_[i].local().To(Device::Cpu())});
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

absl::StatusOr<Outcome> Combine(World& world, Outcome own) {
  DT_ASSIGN_OR_RETURN(const Tensor bytes, Tensor::Borrow(&own, {sizeof(own)}, DType::kU8));
  DT_ASSIGN_OR_RETURN(const Tensor gathered, AllGather(world, world.ranks(), bytes));
  std::vector<Outcome> outcomes(world.size());
  std::memcpy(outcomes.data(), gathered.To(Device::Cpu()).bytes(), gathered.num_bytes());
  Outcome all = outcomes[0];
  for (int rank = 1; rank < world.size(); ++rank) {
    all.bytes_received += outcomes[rank].bytes_received;
    all.cross_host_bytes += outcomes[rank].cross_host_bytes;
    all.synchronizations = std::max(all.synchronizations, outcomes[rank].synchronizations);
    if (all.difference[0] == '\0') std::ranges::copy(outcomes[rank].difference, all.difference);
  }
  return all;
}

}  // namespace

absl::StatusOr<Outcome> RunJob(World& world, const Job& job) try {
  Outcome own{};
  if (const absl::Status status = RankRun(world, job, own).Run(); !status.ok())
    return world.Poison(status);
  return Combine(world, own);
} catch (const Error& error) {
  return world.Poison(error.status());
}

std::string DumpPath(const std::string& folder, int rank) {
  return folder + "/" + RankFileName(rank);
}

}  // namespace dtensor::cli
