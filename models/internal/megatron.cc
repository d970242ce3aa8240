#include "dtensor/models/internal/megatron.h"

#include <bit>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/needed_tensors.h"
#include "dtensor/models/internal/shape_check.h"

namespace dtensor::models {
namespace {

absl::Status CheckSettings(const Model& model, const ModelConfig& config) {
  // These change what the same weights compute.
  for (const char* setting :
       {"apply_layernorm_1p", "layernorm_zero_centered_gamma", "attention_output_gate"}) {
    if (model.Is(setting))
      return Invalid("it was trained with ", setting, ", which the model of ",
                     Quoted(config.path()), " lacks");
  }
  for (const auto& [setting, name] : {std::pair{"num_attention_heads", "heads"},
                                      {"num_layers", "layers"},
                                      {"num_experts", "experts"},
                                      {"num_query_groups", "kv_heads"}}) {
    const auto found = model.settings.find(setting);
    if (found == model.settings.end() ||
        found->second == config.Find(name).value_or(found->second) ||
        (found->first == "num_query_groups" && !model.Is("group_query_attention")))
      continue;
    return Invalid("it was trained with ", setting, " ", found->second, ", but ",
                   Quoted(config.path()), " gives ", *config.Find(name),
                   "; give the model's own config");
  }
  return absl::OkStatus();
}

// What Megatron calls a ShardedObject: a list with its one value.
Item ObjectNamed(std::string name, PlainValue value) {
  PlainValue list{.kind = PlainValue::Kind::kList, .items = {std::move(value)}};
  return {
      .name = std::move(name), .kind = Item::Kind::kOpaque, .read_plain = [list] { return list; }};
}

}  // namespace

absl::Status CheckAgainstConfig(Model& model) {
  const ModelConfig* config = model.usable_config();
  if (config == nullptr) return absl::OkStatus();
  // Megatron's own files describe its names.
  model.outdated_files.insert(model.outdated_files.end(), {"metadata.json", "common.pt"});
  DT_RETURN_IF_ERROR(CheckSettings(model, *config));
  absl::Status shortfall = CheckNeededTensors(model).missing;
  DT_RETURN_IF_ERROR(CheckShapes(model, shortfall));
  return shortfall;
}

absl::Status AddMegatronEntries(Model& model) {
  model.is_for_megatron = true;
  model.made_files["metadata.json"] =
      R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1})";
  const auto text = [](const char* word) { return PlainValue{PlainValue::Kind::kString, 0, word}; };
  const PlainValue version{PlainValue::Kind::kFloat, std::bit_cast<int64_t>(3.0)};
  std::vector<Item> added = {ObjectNamed(
      "common_state/shard_0_1",
      {.kind = PlainValue::Kind::kDict,
       .items = {
           text("checkpoint_version"), version, text("iteration"), {PlainValue::Kind::kInteger}}})};
  // Each linear layer and, with Transformer Engine, each norm and attention has an extra state.
  std::set<std::pair<std::string, Shape>> modules;
  for (const Item& item : model.items) {
    std::string_view module = item.name;
    if (!absl::ConsumeSuffix(&module, ".weight") || !module.starts_with("decoder.") ||
        module.ends_with("router"))
      continue;
    const size_t own_dims =
        std::min<size_t>(module.ends_with("layernorm") ? 1 : 2, item.shape.size());
    const Shape stacked(item.shape.begin(), item.shape.end() - own_dims);
    modules.emplace(module, stacked);
    if (absl::ConsumeSuffix(&module, "linear_proj"))
      modules.emplace(absl::StrCat(module, "core_attention"), stacked);
  }
  for (const auto& [module, stacked] : modules) {
    const Box all = Box::Whole(stacked.empty() ? Shape{1} : stacked);
    for (int64_t at = 0; at < all.volume(); ++at) {
      added.push_back(ObjectNamed(
          absl::StrCat(module, "._extra_state/shard_", absl::StrJoin(all.IndexAt(at), "."), "_",
                       absl::StrJoin(all.sizes, ".")),
          {}));
    }
  }
  std::ranges::move(added, std::back_inserter(model.items));
  return SortItems(model.items);
}

}  // namespace dtensor::models
