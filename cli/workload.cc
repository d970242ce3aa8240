#include "dtensor/cli/workload.h"

#include <map>
#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/cli/tensor_list.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/redistribute/batch.h"

namespace dtensor::cli {
namespace {

absl::StatusOr<PlanOptions> ReadPlanOptions(const Arguments& arguments) {
  PlanOptions options;
  if (arguments.memory) {
    DT_ASSIGN_OR_RETURN(options.memory_budget,
                        WithContext(ParseBytes(*arguments.memory), "--memory"));
  }
  if (arguments.ranks_per_host) {
    DT_ASSIGN_OR_RETURN(const int64_t count,
                        ParseInteger(*arguments.ranks_per_host, "--ranks-per-host"));
    DT_ASSIGN_OR_RETURN(options.hosts,
                        WithContext(Hosts::WithRanksPerHost(count), "--ranks-per-host"));
  }
  return options;
}

absl::Status CheckPlanIsFor(const PlanFile& moves, const TensorList& list) {
  std::map<std::string_view, const checkpoint::Item*> unplanned;
  for (const checkpoint::Item& item : list.items()) unplanned[item.name] = &item;
  for (size_t i = 0; i < moves.plans.size(); ++i) {
    const auto given = unplanned.extract(moves.names[i]);
    const Plan& plan = moves.plans[i];
    if (!given || given.mapped()->shape != plan.from().shape() ||
        given.mapped()->type->dtype != plan.dtype()) {
      return Invalid("the plan has tensor ", Quoted(moves.names[i]), " of ", ToString(plan.dtype()),
                     "[", ShapeToString(plan.from().shape()),
                     "], which is not among those given; plan again for these tensors");
    }
  }
  if (unplanned.empty()) return absl::OkStatus();
  return Invalid("the plan lacks tensor ", Quoted(unplanned.begin()->first),
                 "; plan again for these tensors");
}

void TakeValuesAndNotes(TensorList list, Workload& workload) {
  std::ranges::move(list.contents.warnings, std::back_inserter(workload.notes));
  if (list.has_values) workload.file.emplace(std::move(list.contents));
}

// --from is of the tensors as they are stored. Transforms keep a layout where it still fits.
absl::Status GiveSourceLayouts(const Arguments& arguments, TensorList& list) {
  if (!arguments.from || list.contents.format == checkpoint::kBareRanksFormat)
    return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(const std::vector<Layout> layouts,
                      list.ChooseLayouts("--from", *arguments.from));
  for (size_t i = 0; i < layouts.size(); ++i) list.contents.items[i].layout = layouts[i];
  return absl::OkStatus();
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
    BatchPlanner planner(workload.moves.options);
    for (Plan& plan : workload.moves.plans) {
      DT_ASSIGN_OR_RETURN(plan, planner.PlanFor(plan.from().shape(), plan.dtype(),
                                                plan.from().layout(), plan.to().layout()));
    }
  }
  if (arguments.shape || arguments.dtype || arguments.tensors) {
    DT_ASSIGN_OR_RETURN(TensorList list, TensorList::Load(arguments));
    DT_RETURN_IF_ERROR(list.Transform(workload.moves.transforms, /*are_planned=*/true));
    DT_RETURN_IF_ERROR(CheckPlanIsFor(workload.moves, list));
    TakeValuesAndNotes(std::move(list), workload);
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
  Workload workload;
  DT_ASSIGN_OR_RETURN(workload.moves.options, ReadPlanOptions(arguments));
  DT_ASSIGN_OR_RETURN(TensorList list, TensorList::Load(arguments));
  if (!arguments.from && !list.has_values) return missing("--from");
  DT_RETURN_IF_ERROR(GiveSourceLayouts(arguments, list));
  DT_RETURN_IF_ERROR(list.Transform(arguments.transforms));
  DT_ASSIGN_OR_RETURN(const std::vector<Layout> to, list.ChooseLayouts("--to", *arguments.to));
  DT_ASSIGN_OR_RETURN(const Layout whole, Layout::Replicated({0}));
  BatchPlanner planner(workload.moves.options);
  for (const size_t i : list.Order()) {
    const checkpoint::Item& item = list.items()[i];
    absl::StatusOr<Plan> plan =
        planner.PlanFor(item.shape, item.type->dtype, item.layout.value_or(whole), to[i]);
    if (!plan.ok()) {
      return list.is_state_dict ? WithContext(plan.status(), "tensor " + Quoted(item.name))
                                : plan.status();
    }
    workload.moves.names.push_back(item.name);
    workload.moves.plans.push_back(*std::move(plan));
  }
  workload.moves.transforms = list.transforms;
  TakeValuesAndNotes(std::move(list), workload);
  return workload;
}

void PrintNotes(const std::vector<std::string>& notes, std::ostream& out) {
  for (const std::string& note : notes) out << "note: " << note << '\n';
}

}  // namespace dtensor::cli
