#include "dtensor/models/internal/needed_tensors.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/models/internal/reshaping.h"

namespace dtensor::models {
namespace {

constexpr int64_t kOutsideLayers = -1;

// `dotted` has a dot in front. A weight may be quantised or wrapped, as "qweight" or
// "base_layer.weight" is.
bool StandsFor(std::string_view dotted, std::string_view needed) {
  const std::string_view module = needed.substr(0, needed.rfind('.') + 1);
  const size_t at = dotted.rfind(module);
  if (at == std::string_view::npos || at == 0 || dotted[at - 1] != '.') return false;
  const std::string_view rest = dotted.substr(at + module.size());
  return absl::StrContains(rest, needed.substr(module.size())) &&
         std::ranges::none_of(std::array{"lora", "scale", "zero", "shape", "weight."},
                              [&](const char* word) { return absl::StrContains(rest, word); });
}

// `list` is what stands before a layer's number.
absl::Status LayerIsMissing(const ModelConfig& config, int64_t layers, std::string_view list,
                            const std::set<int64_t>& present) {
  int64_t lacking = 0;
  while (present.contains(lacking)) ++lacking;
  return Invalid(Quoted(config.path()), " gives ", layers,
                 " layers, but there are tensors for only ", present.size(), ": ",
                 Quoted(absl::StrCat(list, lacking)), " is missing");
}

class NeedsCheck {
 public:
  NeedsCheck(const LayoutPreset& preset, const ModelConfig& config, const std::vector<Item>& items)
      : preset_(preset), config_(config), met_(preset.needs.size()) {
    for (const auto& need : preset.needs) {
      const std::string& name = need.names.front();
      const auto outside = preset.Find(name);
      rules_.push_back((outside ? outside : preset.Find(preset.layer + ".0." + name))->rule);
    }
    for (const Item& item : items) {
      if (item.is_tensor() && !SoundsLikeOptimiserState(item.name) && !IsOfATower(item.name) &&
          WeightOf(item, items) == nullptr)
        Add(item);
    }
  }

  NeededTensors Run(int64_t layers) const {
    // An adapter, or a model under other names.
    if (!has_met_any_in_layers_ && (has_strangers_in_layers_ || !has_met_any_)) return {};
    NeededTensors result{.has_all = true};
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (!layers_.contains(layer))
        return {LayerIsMissing(config_, layers, prefix_ + preset_.layer + ".", layers_)};
    }
    std::vector<std::string> missing;
    for (size_t need = 0; need < met_.size(); ++need) {
      if (!Applies(need)) continue;
      const bool is_in_layers = StageOf(need) == LayoutPreset::Stage::kLayer;
      if (met_[need].layers.empty() &&
          (is_in_layers ? HasStandInInLayers(need) : HasStandIn(need))) {
        result.has_all = false;
        continue;
      }
      for (int64_t layer = is_in_layers ? 0 : kOutsideLayers; layer < (is_in_layers ? layers : 0);
           ++layer) {
        if (met_[need].layers.contains(layer)) continue;
        // The parts of a fused weight are missed under one name.
        std::string name = NameOf(need, layer);
        if (missing.size() > 100 || std::ranges::count(missing, name) == 0)
          missing.push_back(std::move(name));
      }
    }
    if (missing.empty()) return result;
    return {Invalid("the model of ", Quoted(config_.path()), " needs ", ListNames(missing),
                    missing.size() == 1 ? ", which is missing" : ", which are missing")};
  }

 private:
  struct Met {
    std::set<int64_t> layers;
    std::string_view name;
  };

  void Add(const Item& item) {
    const std::optional<LayoutPreset::Layer> layer = preset_.LayerOf(item.name);
    const std::string dotted = "." + item.name;
    bool is_known = preset_.Find(item.name).has_value();
    for (size_t need = 0; need < met_.size(); ++need) {
      const std::vector<std::string>& names = preset_.needs[need].names;
      const auto name =
          std::ranges::find_if(names, [&](auto& one) { return StandsFor(dotted, one); });
      if (name == names.end() ||
          layer.has_value() != (StageOf(need) == LayoutPreset::Stage::kLayer))
        continue;
      met_[need].layers.insert(layer ? layer->number : kOutsideLayers);
      met_[need].name = *name;
      if (names.size() == 2) family_ = name - names.begin();
      has_met_any_in_layers_ |= layer.has_value();
      if (layer) prefix_ = item.name.substr(0, layer->begin - preset_.layer.size() - 1);
      is_known = has_met_any_ = true;
    }
    if (layer) layers_.insert(layer->number);
    if (is_known) return;
    has_strangers_in_layers_ |= layer.has_value();
    has_strange_matrices_ |= layer && item.shape.size() > 1;
    if (!layer) strangers_.push_back(&item);
  }

  LayoutPreset::Stage StageOf(size_t need) const { return rules_[need]->stage; }

  bool HasHead() const {
    for (size_t need = 0; need < met_.size(); ++need) {
      if (StageOf(need) == LayoutPreset::Stage::kHead && !met_[need].layers.empty()) return true;
    }
    return false;
  }

  bool Applies(size_t need) const {
    const absl::StatusOr<bool> is_tied = config_.json()["tie_word_embeddings"].AsBool();
    const std::string architectures =
        config_.json().Find("architectures") ? config_.json()["architectures"].ToText() : "null";
    // Unless the config says otherwise, GPT-2 ties its head and the CausalLM classes don't.
    const bool is_causal = absl::StrContains(architectures, "CausalLM");
    const bool has_own_head = !is_tied.value_or(!is_causal);
    if (StageOf(need) == LayoutPreset::Stage::kHead) {
      // Embedding models save the bare model under the config that they were trained from.
      const bool is_bare = is_causal && prefix_.empty() && family_ == 0;
      return has_own_head && !is_bare &&
             (is_causal || architectures == "null" || absl::StrContains(architectures, "LMHead"));
    }
    // Of two tied tensors, either may be the one that is saved.
    if (StageOf(need) == LayoutPreset::Stage::kEmbedding && is_tied.value_or(false) && HasHead())
      return false;
    const std::vector<std::string>& conditions = preset_.needs[need].conditions;
    return conditions.empty() || std::ranges::any_of(conditions, [&](const std::string& one) {
             return std::ranges::all_of(
                 std::vector<std::string>(absl::StrSplit(one, ' ')), [&](const std::string& word) {
                   return word == config_.model_type() || config_.IsTrue(word);
                 });
           });
  }

  bool HasStandInInLayers(size_t need) const {
    const auto& shape = rules_[need]->shape;
    return shape && shape->size() > 1 ? has_strange_matrices_ : has_strangers_in_layers_;
  }

  // A tensor outside the layers that may be it, under another name.
  bool HasStandIn(size_t need) const {
    return std::ranges::any_of(strangers_, [&](const Item* item) {
      std::optional<std::pair<int, int64_t>> other_vocabulary;
      return rules_[need]->CheckShape(item->shape, &config_, other_vocabulary).ok() &&
             (!other_vocabulary || item->shape[other_vocabulary->first] > other_vocabulary->second);
    });
  }

  std::string NameOf(size_t need, int64_t layer) const {
    const std::vector<std::string>& names = preset_.needs[need].names;
    const std::string_view name =
        met_[need].name.empty() ? names[std::min(family_, names.size() - 1)] : met_[need].name;
    if (layer != kOutsideLayers) return absl::StrCat(prefix_, preset_.layer, ".", layer, ".", name);
    return absl::StrCat(StageOf(need) == LayoutPreset::Stage::kHead ? "" : prefix_, name);
  }

  const LayoutPreset& preset_;
  const ModelConfig& config_;
  // One of each for each need.
  std::vector<const LayoutPreset::Rule*> rules_;
  std::vector<Met> met_;
  std::set<int64_t> layers_;
  bool has_met_any_in_layers_ = false;
  bool has_met_any_ = false;
  bool has_strangers_in_layers_ = false;
  bool has_strange_matrices_ = false;
  std::vector<const Item*> strangers_;
  // How this checkpoint would name a tensor: what stands before the layers, and which of a need's
  // names it uses.
  std::string prefix_;
  size_t family_ = 0;
};

using LayerLists = std::map<std::string_view, std::set<int64_t>>;

// Whether a key like "num_layers" has this count. Some models run each layer twice.
bool GivesLayerCount(const JsonValue& json, int64_t count) {
  const auto members = json.AsObject();
  return members.ok() && std::ranges::any_of(*members, [&](const auto& one) {
           return one.first == "text_config"
                      ? GivesLayerCount(one.second, count)
                      : one.first.starts_with("num_") && absl::StrContains(one.first, "layers") &&
                            one.second.AsInteger().value_or(-1) == count;
         });
}

// For a model that no preset knows. Its layers may be split among several lists.
absl::Status CheckLayerCount(const ModelConfig& config, const std::vector<Item>& items) {
  LayerLists lists;
  for (const Item& item : items) {
    if (absl::StrContains(item.name, "lora_")) return absl::OkStatus();
    const auto layer = item.is_tensor() ? FindLayer(item.name) : std::nullopt;
    if (!layer || SoundsLikeOptimiserState(item.name) || IsOfATower(item.name)) continue;
    lists[layer->first].insert(layer->second);
  }
  constexpr std::pair<std::string_view, std::string_view> kKeys[] = {
      {"encoder.layers.", "encoder_layers"},
      {"decoder.layers.", "decoder_layers"},
      {"encoder.block.", "num_layers"},
      {"decoder.block.", "num_decoder_layers"}};
  int64_t count = 0;
  for (const auto& list : lists) {
    count += std::ssize(list.second);
    for (const auto& [name, key] : kKeys) {
      const int64_t layers =
          absl::StripPrefix(list.first, "model.") == name ? config.Find(key).value_or(0) : 0;
      if (std::ssize(list.second) < layers)
        return LayerIsMissing(config, layers, list.first, list.second);
    }
  }
  // EfficientNet's key is no count of anything.
  const int64_t layers = config.Find("layers").value_or(0);
  if (count == 0 || count >= layers || config.model_type() == "efficientnet")
    return absl::OkStatus();
  const auto& longest =
      *std::ranges::max_element(lists, {}, [](auto& one) { return one.second.size(); });
  return GivesLayerCount(config.json(), std::ssize(longest.second))
             ? absl::OkStatus()
             : LayerIsMissing(config, layers, longest.first, longest.second);
}

absl::Status CheckScalesArePresent(const ModelConfig& config, const std::vector<Item>& items) {
  if (!config.json().Find("quantization_config")) return absl::OkStatus();
  const auto is_quantised = [](const Item& item) {
    return item.is_tensor() && (item.name.ends_with(".qweight") ||
                                (IsFloating(item.type->dtype) && item.type->size() == 1 &&
                                 item.name.ends_with(".weight")));
  };
  const auto module_of = [](const Item& item) {
    return item.name.substr(0, item.name.rfind('.') + 1);
  };
  // What the scales are called within a module. Only these methods are sure to have any.
  const std::string method =
      config.json()["quantization_config"]["quant_method"].AsString().value_or("");
  std::string usual = method == "fp8" || method == "compressed-tensors" ? "weight_scale" : "";
  const Item* bare = nullptr;
  for (const Item& item : items) {
    if (!is_quantised(item)) continue;
    const std::vector<const Item*> scales = PossibleScalesOf(item, items);
    if (!scales.empty()) usual = scales.front()->name.substr(module_of(item).size());
    if (scales.empty() && bare == nullptr) bare = &item;
  }
  if (bare == nullptr || usual.empty()) return absl::OkStatus();
  return Invalid("the scales ", Quoted(module_of(*bare) + usual), " are missing");
}

}  // namespace

NeededTensors CheckNeededTensors(const Model& model) {
  const ModelConfig* config = model.usable_config();
  if (config == nullptr) return {};
  if (absl::Status scales = CheckScalesArePresent(*config, model.items); !scales.ok())
    return {std::move(scales)};
  const LayoutPreset* preset = LayoutPreset::For(config);
  const std::optional<int64_t> layers = config->Find("layers");
  if (preset == nullptr) return {CheckLayerCount(*config, model.items)};
  if (!layers) return {};
  return NeedsCheck(*preset, *config, model.items).Run(*layers);
}

}  // namespace dtensor::models
