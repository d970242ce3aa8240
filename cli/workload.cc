#include "dtensor/cli/workload.h"

#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/redistribute/batch.h"

namespace dtensor::cli {
namespace {

absl::StatusOr<PlanOptions> ReadPlanOptions(const Arguments& arguments) {
  PlanOptions options;
  DT_RETURN_IF_ERROR(ReadOption("--memory", arguments.memory, ParseBytes, options.memory_budget));
  if (arguments.ranks_per_host) {
    DT_ASSIGN_OR_RETURN(const int64_t count,
                        ParseInteger(*arguments.ranks_per_host, "--ranks-per-host"));
    DT_ASSIGN_OR_RETURN(options.hosts,
                        WithContext(Hosts::WithRanksPerHost(count), "--ranks-per-host"));
  }
  return options;
}

absl::StatusOr<TensorList> ReadOneTensor(const Arguments& arguments) {
  if (arguments.shape->empty()) return Invalid("--shape is empty; write it like 8x6, or 'scalar'");
  DT_ASSIGN_OR_RETURN(Shape shape, WithContext(ParseShape(*arguments.shape), "--shape"));
  DT_ASSIGN_OR_RETURN(const DType dtype,
                      WithContext(ParseDType(arguments.dtype.value_or("f32")), "--dtype"));
  return TensorList::Single(std::move(shape), dtype, ReadOpenOptions(arguments));
}

void TakeValuesAndNotes(const TensorList& list, Workload& workload) {
  workload.notes.insert(workload.notes.end(), list.warnings().begin(), list.warnings().end());
  workload.file = list.Values();
}

absl::StatusOr<Workload> LoadPlanned(const Arguments& arguments) {
  if (!arguments.transforms.empty())
    return Invalid("--plan has its own transforms; leave out --transform");
  if (arguments.from || arguments.to || arguments.ranks_per_host) {
    return Invalid(
        "--plan has its own layouts and hosts; leave out --from, --to and --ranks-per-host");
  }
  if (arguments.dtype && !arguments.shape)
    return Invalid("--plan has its own dtypes; leave out --dtype");
  Workload workload;
  DT_ASSIGN_OR_RETURN(workload.moves, PlanFile::Load(*arguments.plan));
  if (workload.moves.lists_other_transfers) {
    workload.notes.emplace_back(
        "the file's transfers are valid, but differ from the ones that dtensor makes, which are "
        "used");
  }
  if (arguments.memory) {
    DT_ASSIGN_OR_RETURN(const PlanOptions given, ReadPlanOptions(arguments));
    workload.moves.options.memory_budget = given.memory_budget;
    DT_RETURN_IF_ERROR(Replan(workload.moves));
  }
  if (arguments.shape || arguments.dtype || arguments.tensors) {
    DT_ASSIGN_OR_RETURN(TensorList list, ReadTensors(arguments));
    DT_RETURN_IF_ERROR(list.Follow(workload.moves));
    TakeValuesAndNotes(list, workload);
  }
  return workload;
}

}  // namespace

absl::StatusOr<Workload> Workload::Load(const Arguments& arguments) {
  if (arguments.plan) return LoadPlanned(arguments);
  const auto missing = [](std::string_view option) {
    return Invalid(option, " is missing; give a layout, like 'dp=2,tp=4:S(0),R'");
  };
  if (!arguments.from && !arguments.tensors) return missing("--from");
  if (!arguments.to) return missing("--to");
  DT_ASSIGN_OR_RETURN(const PlanOptions options, ReadPlanOptions(arguments));
  DT_ASSIGN_OR_RETURN(TensorList list, ReadTensors(arguments));
  if (!arguments.from && !list.has_values()) return missing("--from");
  DT_RETURN_IF_ERROR(list.Transform(arguments.transforms));
  Workload workload;
  DT_ASSIGN_OR_RETURN(workload.moves, list.PlanTo(*arguments.to, options));
  TakeValuesAndNotes(list, workload);
  return workload;
}

absl::StatusOr<TensorList> ReadTensors(const Arguments& arguments) {
  if (arguments.shape.has_value() == arguments.tensors.has_value()) {
    return Invalid("give either --shape, like --shape 8x6, or --tensors CHECKPOINT",
                   arguments.shape ? ", not both" : "");
  }
  if (arguments.shape) return ReadOneTensor(arguments);
  if (arguments.dtype)
    return Invalid("--dtype goes with --shape, and --tensors has its own dtypes; leave it out");
  absl::StatusOr<TensorList> list =
      TensorList::Open(*arguments.tensors, ReadOpenOptions(arguments));
  DT_RETURN_IF_ERROR(DamageIsBadInput(list.status()));
  return list;
}

absl::Status Replan(PlanFile& moves) {
  BatchPlanner planner(moves.options, moves.plans.size());
  for (Plan& plan : moves.plans) {
    DT_ASSIGN_OR_RETURN(plan, planner.PlanFor(plan.from().shape(), plan.dtype(),
                                              plan.from().layout(), plan.to().layout()));
  }
  return absl::OkStatus();
}

void PrintNotes(const std::vector<std::string>& notes, std::ostream& out) {
  for (const std::string& note : notes) out << "note: " << note << '\n';
}

}  // namespace dtensor::cli
