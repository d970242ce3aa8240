#include "dtensor/redistribute/plan_report.h"

#include <algorithm>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/internal/problem.h"
#include "dtensor/redistribute/internal/traffic.h"

namespace dtensor {
namespace {

int64_t Largest(const std::vector<int64_t>& values) {
  return values.empty() ? 0 : std::ranges::max(values);
}

// Names the stages that move anything, and joins the two halves of an all-reduce.
class StepNamer {
 public:
  StepNamer(const Plan& plan, const Traffic& traffic)
      : plan_(plan), problem_(plan.problem()), pattern_(problem_.pattern) {
    for (int index = 0; index < std::ssize(traffic.stages); ++index) {
      const StageTraffic& stage = traffic.stages[index];
      if (stage.Total() == 0) continue;
      steps_.push_back({.first_stage = static_cast<Stage>(index),
                        .last_stage = static_cast<Stage>(index),
                        .bytes_received = stage.Total(),
                        .cross_host_bytes = stage.CrossHostTotal()});
    }
  }

  std::vector<Step> Name() && {
    if (steps_.empty()) {
      steps_.emplace_back();
    } else if (IsAllReduce()) {
      if (steps_.size() > 1) {
        steps_[0].bytes_received += steps_[1].bytes_received;
        steps_[0].cross_host_bytes += steps_[1].cross_host_bytes;
        steps_.pop_back();
      }
      steps_[0].last_stage = Stage::kFirstCopy;
      Label(steps_[0], Step::Op::kAllReduce, pattern_.all_reduced);
    } else {
      for (Step& step : steps_) LabelAlone(step);
    }
    for (size_t i = 0; i < steps_.size(); ++i) {
      steps_[i].before = i == 0 ? plan_.from().layout().ToString() : steps_[i - 1].after;
      steps_[i].after = i + 1 == steps_.size() ? plan_.to().layout().ToString()
                                               : DescribeAfter(steps_[i].last_stage);
    }
    return std::move(steps_);
  }

 private:
  // True if the pattern is one, and the plan moves just what one in each row of the mesh would.
  bool IsAllReduce() const {
    if (!pattern_.is_regular || pattern_.all_reduced.empty() || !pattern_.scattered.empty() ||
        !pattern_.gathered.empty() || steps_.front().first_stage != Stage::kReduce ||
        steps_.back().last_stage > Stage::kFirstCopy) {
      return false;
    }
    if (problem_.short_route.kind == ShortRoute::kOneStep) return true;
    int64_t held = 0;
    for (int tile = 0; tile < problem_.target.tiles().size(); ++tile) {
      held += problem_.target.tiles().view(tile).volume() *
              std::ssize(problem_.target.tiles().replicas(tile));
    }
    const int64_t moved =
        steps_.front().bytes_received + (steps_.size() > 1 ? steps_.back().bytes_received : 0);
    return moved ==
           held / plan_.addend_count() * 2 * (plan_.addend_count() - 1) * SizeOf(plan_.dtype());
  }

  void LabelAlone(Step& step) const {
    if (problem_.short_route.kind == ShortRoute::kGrid && !pattern_.all_reduced.empty())
      return Label(step, Step::Op::kAllReduce, {});
    if (step.first_stage < Stage::kFirstCopy) {
      step.op = Step::Op::kReduceScatter;
      const Layout& from = plan_.from().layout();
      for (const int axis : from.AxesOf<Partial>()) {
        if (from.mesh().shape()[axis] > 1 && !absl::c_contains(pattern_.kept_partial, axis)) {
          step.axes.push_back(from.mesh().names()[axis]);
        }
      }
      return;
    }
    const bool is_only_copy = step.first_stage == Stage::kFirstCopy && &step == &steps_.back();
    const bool is_partial = plan_.addend_count() > 1;
    if (is_only_copy && pattern_.is_regular && !is_partial && problem_.keeps_to_rows &&
        GathersInRows(step)) {
      return Label(step, Step::Op::kAllGather, pattern_.gathered);
    }
    if (is_only_copy && pattern_.is_regular && is_partial && problem_.has_one_host) {
      return Label(step, Step::Op::kAllGather, pattern_.ReplicatedAxes());
    }
    std::vector<int> axes = pattern_.changed;
    if (pattern_.from &&
        !(is_only_copy && problem_.keeps_to_rows && problem_.has_one_host && !is_partial)) {
      // Ranks may read any replica, or pass on what they got, so any axis but a lane may be
      // crossed.
      axes.clear();
      for (int axis = 0; axis < pattern_.from->mesh.ndim(); ++axis) {
        const bool is_kept_shard =
            std::holds_alternative<Shard>(pattern_.from->placements[axis]) &&
            std::get<Shard>(pattern_.from->placements[axis]).repeat.empty() &&
            !absl::c_contains(pattern_.changed, axis);
        if (pattern_.from->mesh.shape()[axis] > 1 && !is_kept_shard &&
            !absl::c_contains(pattern_.kept_partial, axis)) {
          axes.push_back(axis);
        }
      }
    }
    Label(step, Step::Op::kAllToAllSingle, axes);
  }

  // A replica on a rank's own host is read before the one in its row.
  bool GathersInRows(const Step& step) const {
    if (problem_.has_one_host || problem_.source.largest_group() == 1 ||
        step.cross_host_bytes == step.bytes_received) {
      return true;
    }
    const DeviceMesh& mesh = pattern_.from->mesh;
    return std::ranges::all_of(mesh.ranks(), [&](int rank) {
      Dims first_in_row = *mesh.CoordinatesOf(rank);
      for (const int axis : pattern_.gathered) first_in_row[axis] = 0;
      return problem_.hosts.HostOf(rank) == problem_.hosts.HostOf(*mesh.RankAt(first_in_row));
    });
  }

  void Label(Step& step, Step::Op op, const std::vector<int>& axes) const {
    step.op = op;
    for (const int axis : axes) step.axes.push_back(pattern_.from->mesh.names()[axis]);
  }

  std::string DescribeAfter(Stage stage) const {
    if (stage == Stage::kHostReduce) {
      return problem_.every_rank_has_own_host ? "(addends reduced within each row of a grid)"
                                              : "(addends reduced within each host)";
    }
    if (problem_.short_route.has_relays())
      return "(each rank holds parts for its column of a grid)";
    if (stage != Stage::kReduce) return "(some target ranks hold parts, to pass on)";
    const MeshSpec& from = *plan_.from().layout().mesh_spec();
    std::vector<std::string> placements;
    for (int axis = 0; axis < from.mesh.ndim(); ++axis) {
      const bool stays = std::holds_alternative<Shard>(from.placements[axis]) ||
                         from.mesh.shape()[axis] == 1 ||
                         absl::c_contains(pattern_.kept_partial, axis);
      const bool is_final =
          pattern_.is_regular && problem_.has_one_host &&
          (absl::c_contains(pattern_.scattered, axis) || absl::c_contains(pattern_.sliced, axis));
      placements.push_back(stays      ? ToString(from.placements[axis])
                           : is_final ? ToString(pattern_.to->placements[axis])
                                      : "S(*)");
    }
    return absl::StrCat(from.mesh.ToString(), ":", absl::StrJoin(placements, ","));
  }

  const Plan& plan_;
  const Problem& problem_;
  const Pattern& pattern_;
  std::vector<Step> steps_;
};

double EstimateSeconds(const StageTraffic& stage, int64_t rounds, const CostModel& costs) {
  if (stage.Total() == 0) return 0;
  const auto rank_bytes =
      static_cast<double>(std::max(Largest(stage.sent_by_rank), Largest(stage.received_by_rank)));
  const auto host_bytes =
      static_cast<double>(std::max(Largest(stage.leaving_host), Largest(stage.entering_host)));
  const double latency =
      host_bytes > 0 ? costs.inter_host_latency_seconds : costs.intra_host_latency_seconds;
  const bool all_crosses = stage.CrossHostTotal() == stage.Total();
  return latency * static_cast<double>(rounds) +
         std::max(all_crosses ? 0 : rank_bytes / costs.intra_host_bytes_per_second,
                  host_bytes / costs.inter_host_bytes_per_second);
}

}  // namespace

std::string_view ToString(Step::Op op) {
  constexpr std::string_view kNames[] = {"local", "all_gather", "reduce_scatter", "all_reduce",
                                         "all_to_all_single"};
  return kNames[static_cast<int>(op)];
}

absl::StatusOr<PlanReport> PlanReport::Create(absl::Span<const Plan> plans,
                                              const CostModel& costs) {
  // Copies of one plan share their problem.
  std::map<const Problem*, std::vector<size_t>> copies;
  for (size_t i = 0; i < plans.size(); ++i) copies[&plans[i].problem()].push_back(i);

  PlanReport report;
  report.steps.resize(plans.size());
  PlanSummary& summary = report.summary;
  const RoundSchedule schedule = RoundSchedule::Of(plans);
  std::vector<StageTraffic> stages;
  // The scratch memory of the plans that share a round adds up. Their busiest ranks may differ, so
  // this is an upper bound for a batch.
  std::map<int64_t, int64_t> scratch_by_first_round;
  double bytes_in_all = 0;
  for (const auto& [problem, indices] : copies) {
    const Plan& plan = plans[indices.front()];
    const Traffic traffic = CountTraffic(plan);
    const int64_t times = std::ssize(indices);
    stages.resize(std::max(stages.size(), traffic.stages.size()));
    for (int stage = 0; stage < std::ssize(traffic.stages); ++stage) {
      bytes_in_all +=
          static_cast<double>(traffic.stages[stage].Total()) * static_cast<double>(times);
      if (bytes_in_all >= 0x1p62) {
        return Invalid(
            "the traffic of these tensors overflows a 64-bit count of bytes; plan fewer at once");
      }
      stages[stage].Add(traffic.stages[stage], times);
    }
    if (plan.to().layout().reduction()) summary.lower_bound = std::nullopt;
    if (summary.lower_bound) *summary.lower_bound += traffic.lower_bound * times;
    const std::vector<Step> steps = StepNamer(plan, traffic).Name();
    for (const size_t index : indices) {
      report.steps[index] = steps;
      int64_t& scratch = scratch_by_first_round[schedule.first_round[index]];
      scratch += (Largest(traffic.scratch_by_rank) + plan.rounds() - 1) / plan.rounds();
      summary.staging_bytes = std::max(summary.staging_bytes, scratch);
    }
  }

  StageTraffic all;
  for (const StageTraffic& stage : stages) {
    all.Add(stage, 1);
    summary.estimated_seconds += EstimateSeconds(stage, schedule.rounds, costs);
  }
  summary.bytes_received = all.Total();
  summary.cross_host_bytes = all.CrossHostTotal();
  summary.max_rank_bytes_sent = Largest(all.sent_by_rank);
  summary.max_rank_bytes_received = Largest(all.received_by_rank);
  return report;
}

void ForEachTransferOfStep(const Plan& plan, const Step& step,
                           absl::FunctionRef<void(const Transfer&)> visit) {
  for (int stage = static_cast<int>(step.first_stage); stage <= static_cast<int>(step.last_stage);
       ++stage) {
    plan.ForEachTransfer([&](const Transfer& transfer) {
      if (transfer.stage == static_cast<Stage>(stage) && step.Includes(transfer)) visit(transfer);
    });
  }
}

SplitSizes SplitSizesOf(absl::Span<const Transfer> transfers_of_rank, const Step& step, int rank,
                        int world_size) {
  SplitSizes sizes{std::vector<int64_t>(world_size), std::vector<int64_t>(world_size)};
  for (const Transfer& transfer : transfers_of_rank) {
    // What a rank reduces into its own target, it keeps in the step that copies.
    const bool is_kept =
        transfer.from_rank == transfer.to_rank && transfer.to_place == Place::kTarget;
    if (is_kept ? step.first_stage != Stage::kFirstCopy : !step.Includes(transfer)) continue;
    if (transfer.from_rank == rank) {
      sizes.input_split_sizes[transfer.to_rank] += transfer.box.volume();
    }
    if (transfer.to_rank == rank) {
      sizes.output_split_sizes[transfer.from_rank] += transfer.box.volume();
    }
  }
  return sizes;
}

}  // namespace dtensor
