#include "dtensor/cli/workload.h"

#include <filesystem>
#include <fstream>
#include <map>
#include <ostream>
#include <set>

#include "absl/strings/match.h"
#include "dtensor/placement/layout_json.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::cli {
namespace {

absl::StatusOr<std::vector<TensorList::Entry>> ParseList(std::string_view text) {
  DT_ASSIGN_OR_RETURN(JsonValue json, JsonValue::Parse(text));
  if (json.is_object()) {
    DT_RETURN_IF_ERROR(json.CheckKeys({"$schema", "tensors"}));
    json = json["tensors"];
  }
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, json.AsList());
  std::vector<TensorList::Entry> entries;
  std::set<std::string> names;
  for (const JsonValue& item : items) {
    DT_RETURN_IF_ERROR(item.CheckKeys({"name", "shape", "dtype"}));
    TensorList::Entry& entry = entries.emplace_back();
    DT_ASSIGN_OR_RETURN(entry.name, item["name"].AsString());
    DT_ASSIGN_OR_RETURN(entry.shape, ReadShape(item["shape"]));
    DT_ASSIGN_OR_RETURN(entry.dtype, ReadDType(item["dtype"]));
    DT_RETURN_IF_ERROR(item.Locate(CheckShape(entry.shape, entry.dtype)));
    if (!names.insert(entry.name).second) {
      return item.Fail("the name " + Quoted(entry.name) + " is repeated; give each tensor its own");
    }
  }
  return entries;
}

// By its contents, whatever it is called. A safetensors file starts with a length whose upper bytes
// are zero, as no text's are.
bool HoldsJson(const std::string& path) {
  std::error_code error;
  if (std::filesystem::is_fifo(path, error)) return true;  // Looking would use it up.
  std::string start(4096, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  if (start.size() < 8) {
    return absl::EndsWithIgnoreCase(path, ".json") ||
           (LooksLikeJson(start) && !absl::StrContains(start, '\0'));
  }
  return start.compare(4, 4, std::string(4, '\0')) != 0 &&
         (LooksLikeJson(start) || absl::EndsWithIgnoreCase(path, ".json"));
}

absl::StatusOr<TensorList> LoadStateDict(const std::string& argument) {
  TensorList list{.is_state_dict = true};
  std::error_code error;
  if (!std::filesystem::exists(argument, error) && LooksLikeJson(argument)) {
    DT_ASSIGN_OR_RETURN(list.entries, ParseList(argument));
  } else if (HoldsJson(argument)) {
    DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(argument));
    DT_ASSIGN_OR_RETURN(list.entries, WithContext(ParseList(text), Quoted(argument)));
  } else {
    DT_ASSIGN_OR_RETURN(list.file, SafetensorsFile::Open(argument));
    for (const SafetensorsFile::Entry& entry : list.file->entries()) {
      list.entries.push_back({entry.name, entry.shape, entry.dtype});
    }
  }
  return list;
}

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
  std::map<std::string_view, const TensorList::Entry*> unplanned;
  for (const TensorList::Entry& entry : list.entries) unplanned[entry.name] = &entry;
  for (size_t i = 0; i < moves.plans.size(); ++i) {
    const auto given = unplanned.extract(moves.names[i]);
    const Plan& plan = moves.plans[i];
    if (!given || given.mapped()->shape != plan.from().shape() ||
        given.mapped()->dtype != plan.dtype()) {
      return Invalid("the plan has tensor ", Quoted(moves.names[i]), " of ", ToString(plan.dtype()),
                     "[", ShapeToString(plan.from().shape()),
                     "], which is not among those given; plan again for these tensors");
    }
  }
  if (unplanned.empty()) return absl::OkStatus();
  return Invalid("the plan lacks tensor ", Quoted(unplanned.begin()->first),
                 "; plan again for these tensors");
}

absl::StatusOr<Workload> LoadPlanned(const Arguments& arguments) {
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
    DT_RETURN_IF_ERROR(CheckPlanIsFor(workload.moves, list));
    workload.file = std::move(list.file);
  }
  return workload;
}

}  // namespace

absl::StatusOr<TensorList> TensorList::Load(const Arguments& arguments) {
  if (arguments.shape.has_value() == arguments.tensors.has_value()) {
    return Invalid("give either --shape, like --shape 8x6, or --tensors FILE",
                   arguments.shape ? ", not both" : "");
  }
  if (arguments.tensors) {
    if (arguments.dtype) {
      return Invalid("--dtype goes with --shape, and --tensors has its own dtypes; leave it out");
    }
    return WithContext(LoadStateDict(*arguments.tensors), "--tensors");
  }
  if (arguments.shape->empty()) return Invalid("--shape is empty; write it like 8x6, or 'scalar'");
  Entry entry{.name = "tensor"};
  DT_ASSIGN_OR_RETURN(entry.shape, WithContext(ParseShape(*arguments.shape), "--shape"));
  DT_ASSIGN_OR_RETURN(entry.dtype,
                      WithContext(ParseDType(arguments.dtype.value_or("f32")), "--dtype"));
  DT_RETURN_IF_ERROR(WithContext(CheckShape(entry.shape, entry.dtype), "--shape"));
  return TensorList{.entries = {std::move(entry)}};
}

absl::StatusOr<std::vector<Layout>> TensorList::ChooseLayouts(
    std::string_view option, const std::string& text, std::vector<std::string>& notes) const {
  DT_ASSIGN_OR_RETURN(const LayoutRules rules, WithContext(LayoutRules::Load(text), option));
  std::vector<Layout> layouts;
  std::vector<std::string_view> replicated;
  for (const Entry& entry : entries) {
    if (!is_state_dict) {
      DT_ASSIGN_OR_RETURN(Layout layout, WithContext(rules.Find(entry.name), option));
      layouts.push_back(std::move(layout));
      continue;
    }
    DT_ASSIGN_OR_RETURN(
        LayoutRules::Choice choice,
        WithContext(rules.Choose(entry.name, static_cast<int>(entry.shape.size())), option));
    if (choice.replicated_for_lack_of_dim) replicated.push_back(entry.name);
    layouts.push_back(std::move(choice.layout));
  }
  std::set<const LayoutRules::Rule*> used;
  for (const Entry& entry : entries) used.insert(rules.FindRule(entry.name));
  for (const LayoutRules::Rule& rule : rules.rules()) {
    if (!used.contains(&rule))
      notes.push_back(
          absl::StrCat(option, " has a rule that no tensor takes: ", Quoted(rule.match)));
  }
  if (!replicated.empty()) {
    notes.push_back(absl::StrCat(option, " shards a dim that is missing in ",
                                 Counted(std::ssize(replicated), "tensor"),
                                 ", replicated instead: ", Quoted(replicated.front()),
                                 replicated.size() > 1 ? " and others" : ""));
  }
  return layouts;
}

absl::StatusOr<Workload> Workload::Load(const Arguments& arguments) {
  if (arguments.plan) return LoadPlanned(arguments);
  if (!arguments.from || !arguments.to) {
    return Invalid(arguments.from ? "--to" : "--from",
                   " is missing; give a layout, like 'dp=2,tp=4:S(0),R'");
  }
  Workload workload;
  DT_ASSIGN_OR_RETURN(workload.moves.options, ReadPlanOptions(arguments));
  DT_ASSIGN_OR_RETURN(TensorList list, TensorList::Load(arguments));
  DT_ASSIGN_OR_RETURN(const std::vector<Layout> from,
                      list.ChooseLayouts("--from", *arguments.from, workload.notes));
  DT_ASSIGN_OR_RETURN(const std::vector<Layout> to,
                      list.ChooseLayouts("--to", *arguments.to, workload.notes));
  BatchPlanner planner(workload.moves.options);
  for (size_t i = 0; i < list.entries.size(); ++i) {
    const TensorList::Entry& entry = list.entries[i];
    absl::StatusOr<Plan> plan = planner.PlanFor(entry.shape, entry.dtype, from[i], to[i]);
    if (!plan.ok()) {
      return list.is_state_dict ? WithContext(plan.status(), "tensor " + Quoted(entry.name))
                                : plan.status();
    }
    workload.moves.names.push_back(entry.name);
    workload.moves.plans.push_back(*std::move(plan));
  }
  workload.file = std::move(list.file);
  return workload;
}

void PrintNotes(const std::vector<std::string>& notes, std::ostream& out) {
  for (const std::string& note : notes) out << "note: " << note << '\n';
}

}  // namespace dtensor::cli
