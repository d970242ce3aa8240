#include "dtensor/models/internal/megatron.h"

#include <bit>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/needed_tensors.h"
#include "dtensor/models/internal/shape_check.h"

namespace dtensor::models {
namespace {

// Each of Megatron's settings that says what the same weights compute, with the config's value.
std::vector<std::pair<std::string, std::optional<double>>> SettingsOf(const Model& model,
                                                                      const ModelConfig& config) {
  const auto number = [](const JsonValue& json) {
    return json.AsNumber().ok() ? std::optional(*json.AsNumber()) : std::nullopt;
  };
  const auto count = [&](const char* name, bool applies = true) -> std::optional<double> {
    return applies ? config.Find(name) : std::nullopt;
  };
  const JsonValue& json = config.json();
  const std::optional<double> theta = number(json["rope_theta"]);
  return {{"apply_layernorm_1p", 0},
          {"layernorm_zero_centered_gamma", 0},
          {"attention_output_gate", 0},
          {"squared_relu", 0},
          {"swiglu", 1},
          {"rotary_percent", 1},
          {"rotary_base", theta ? theta : number(json["rope_parameters"]["rope_theta"])},
          {"norm_epsilon", number(json["rms_norm_eps"])},
          {"layernorm_epsilon", number(json["rms_norm_eps"])},
          {"num_attention_heads", count("heads")},
          {"num_layers", count("layers")},
          {"num_experts", count("experts")},
          {"moe_router_topk", count("num_experts_per_tok", model.Is("num_experts"))},
          {"num_query_groups", count("kv_heads", model.Is("group_query_attention"))}};
}

absl::Status CheckSettings(const Model& model, const ModelConfig& config) {
  const auto refusal = [&](const auto& setting, double expected) {
    return Invalid("it was trained with ", setting.first, " ",
                   absl::StrFormat("%.10g", setting.second), ", but the model of ",
                   Quoted(config.path()), " has ", absl::StrFormat("%.10g", expected),
                   "; give the model's own config");
  };
  for (const auto& [name, expected] : SettingsOf(model, config)) {
    const auto found = model.settings.find(name);
    if (expected && found != model.settings.end() &&
        static_cast<float>(found->second) != static_cast<float>(*expected))
      return refusal(*found, *expected);
  }
  // Only padding may be trimmed.
  const auto tokens = model.settings.find("vocab_size");
  const std::optional<double> kept = config.Find("vocab");
  return tokens != model.settings.end() && kept && tokens->second > *kept ? refusal(*tokens, *kept)
                                                                          : absl::OkStatus();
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
  // With experts, its own layers and Transformer Engine's look for this norm under different names.
  const Item* norm = FindItem(model.items, "decoder.layers.mlp.linear_fc1.layer_norm_weight");
  if (norm != nullptr && model.Is("decoder.layers.mlp.router.weight")) {
    model.items.emplace_back(Item(*norm)).Rename("decoder.layers.pre_mlp_layernorm.weight");
  }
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
