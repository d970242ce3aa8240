#include "dtensor/redistribute/plan_file.h"

#include <set>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/internal/listed_plan.h"

namespace dtensor {
namespace {

absl::StatusOr<PlanOptions> ReadOptions(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"memory", "ranks_per_host", "hosts"}));
  PlanOptions options;
  DT_RETURN_IF_ERROR(json.ReadIfPresent("memory", options.memory_budget, &JsonValue::AsInteger));
  if (const auto count = json.Find("ranks_per_host")) {
    if (json.Find("hosts")) {
      return json.Fail("ranks_per_host and hosts say the same thing; keep one");
    }
    DT_ASSIGN_OR_RETURN(const int64_t ranks_per_host, count->AsInteger());
    DT_ASSIGN_OR_RETURN(options.hosts, count->Locate(Hosts::WithRanksPerHost(ranks_per_host)));
  }
  if (const auto hosts = json.Find("hosts")) {
    DT_ASSIGN_OR_RETURN(const std::vector<int> list, hosts->AsListOf(&JsonValue::AsInt));
    DT_ASSIGN_OR_RETURN(options.hosts, hosts->Locate(Hosts::FromList(list)));
  }
  return options;
}

absl::StatusOr<Plan> ReadPlan(const JsonValue& json, BatchPlanner& planner) {
  DT_ASSIGN_OR_RETURN(const Shape shape, ReadShape(json["shape"]));
  DT_ASSIGN_OR_RETURN(const DType dtype, ReadDType(json["dtype"]));
  DT_ASSIGN_OR_RETURN(const Layout from, ReadLayout(json["from"]));
  DT_ASSIGN_OR_RETURN(const Layout to, ReadLayout(json["to"]));
  return json.Locate(planner.PlanFor(shape, dtype, from, to));
}

}  // namespace

absl::StatusOr<PlanFile> PlanFile::Parse(std::string_view text) {
  DT_ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(text));
  DT_RETURN_IF_ERROR(json.CheckVersion(kVersion));
  if (json.Find("mesh") || json.Find("placements"))
    return Invalid("this is a layout, not a plan; make one with dtensor plan --json");
  DT_RETURN_IF_ERROR(json.CheckKeys(
      {"$schema", "version", "summary", "options", "rank", "transforms", "tensors"}));
  if (const auto summary = json.Find("summary")) {
    DT_RETURN_IF_ERROR(summary->CheckKeys({"bytes_received", "lower_bound", "cross_host_bytes",
                                           "max_rank_bytes_sent", "max_rank_bytes_received",
                                           "staging_bytes", "estimated_seconds"}));
  }
  PlanFile file;
  DT_RETURN_IF_ERROR(json.ReadIfPresent("options", file.options, ReadOptions));
  if (const auto transforms = json.Find("transforms")) {
    DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> steps, transforms->AsList());
    for (const JsonValue& step : steps) file.transforms.push_back(step.ToText());
  }
  std::optional<int> rank;
  DT_RETURN_IF_ERROR(json.ReadIfPresent("rank", rank, &JsonValue::AsInt));
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> tensors, json["tensors"].AsList());
  BatchPlanner planner(file.options, tensors.size());
  std::set<std::string> names;
  for (const JsonValue& tensor : tensors) {
    DT_RETURN_IF_ERROR(tensor.CheckKeys({"name", "shape", "dtype", "from", "to", "addends",
                                         "saves_messages", "rounds", "from_pieces", "to_pieces",
                                         "identity_of", "to_values", "steps"}));
    DT_ASSIGN_OR_RETURN(std::string name, tensor["name"].AsString());
    if (!names.insert(name).second) {
      return tensor.Fail("the name " + Quoted(name) + " is repeated; give each tensor its own");
    }
    DT_ASSIGN_OR_RETURN(Plan plan, ReadPlan(tensor, planner));
    file.names.push_back(std::move(name));
    file.plans.push_back(std::move(plan));
  }
  const int world_size = file.world_size();
  for (size_t i = 0; i < tensors.size(); ++i) {
    DT_ASSIGN_OR_RETURN(const bool is_ours, CheckListedPlan(tensors[i], file.plans[i], world_size));
    file.lists_other_transfers |= !is_ours;
  }
  if (rank && (*rank < 0 || *rank >= file.world_size())) {
    return json["rank"].Fail(
        absl::StrCat("rank ", *rank, " is out of range; use 0 to ", file.world_size() - 1));
  }
  return file;
}

absl::StatusOr<PlanFile> PlanFile::Load(const std::string& path) {
  DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(path));
  return WithContext(Parse(text), Quoted(path));
}

}  // namespace dtensor
