#include "dtensor/models/internal/config_update.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/json_edit.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/models/internal/reshaping.h"
#include "dtensor/models/internal/scales.h"

namespace dtensor::models {
namespace {

// For models that no preset knows.
bool HasARowForEachToken(std::string_view name) {
  return std::ranges::any_of(
      std::array{".embed_tokens.", ".word_embeddings.", ".tok_embeddings.", ".wte.", ".embed_in.",
                 ".embed_out.", ".lm_head.", ".shared.", ".cls.predictions."},
      [dotted = absl::StrCat(".", name)](const char* word) {
        return absl::StrContains(dotted, word);
      });
}

// As an expression for compressed-tensors. A model with towers wraps its parts in other modules in
// memory than on disk.
std::string UnderAnyWrappers(std::string_view module) {
  std::vector<std::string_view> words = absl::StrSplit(module, '.');
  std::erase_if(words, [](std::string_view word) { return word.ends_with("model"); });
  constexpr std::string_view kWrappers = R"((\w*model\.)*)";
  std::string expression = "re:";
  for (size_t at = 0; at < words.size(); ++at)
    absl::StrAppend(&expression, at < 2 ? kWrappers : "", words[at],
                    at + 1 < words.size() ? "\\." : "$");
  return expression;
}

class ConfigUpdate {
 public:
  explicit ConfigUpdate(const Model& model)
      : items_(model.items),
        config_(*model.config),
        preset_(LayoutPreset::For(&config_)),
        text_(config_.text()) {
    for (const Item& item : items_) {
      if (item.is_tensor() && !SoundsLikeOptimiserState(item.name) &&
          WeightOf(item, items_) == nullptr) {
        weights_.push_back(&item);
      }
    }
  }

  const std::string& text() const { return text_; }

  // The config's dtype is that of most of the weights. transformers can't build a model in float8.
  void SetDType(const std::set<DType>& targets) {
    std::map<DType, double> elements;
    for (const Item* item : weights_) {
      if (IsFloating(item->type->dtype) && item->type->size() > 1)
        elements[item->type->dtype] += static_cast<double>(NumElements(item->shape));
    }
    if (elements.empty()) return;
    const DType most =
        std::ranges::max_element(elements, {}, [](auto& one) { return one.second; })->first;
    if (!targets.contains(most)) return;
    const std::string name = JsonQuoted(StoredType::Of(most).torch);
    const auto members = *config_.json().AsObject();
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (config_.json().Find(key)) SetJsonMember(text_, {key}, name);
      for (const auto& [part, inner] : members) {
        if (part.ends_with("_config") && part != "quantization_config" && inner.Find(key) &&
            (elements.size() == 1 || part == "text_config")) {
          SetJsonMember(text_, {part, key}, name);
        }
      }
    }
  }

  void SetQuantisation(const std::vector<std::string>& dequantised) {
    const JsonValue about = config_.json()["quantization_config"];
    if (dequantised.empty() || !about.is_object()) return;
    if (std::ranges::none_of(weights_, [&](const Item* item) { return IsScaled(*item); }))
      return SetJsonMember(text_, {"quantization_config"}, std::nullopt);
    const char* key = about.Find("ignore")           ? "ignore"
                      : about.Find("ignored_layers") ? "ignored_layers"
                                                     : "modules_to_not_convert";
    std::vector<std::string> modules =
        about[key].AsListOf(&JsonValue::AsString).value_or(std::vector<std::string>());
    for (const std::string& name : dequantised)
      modules.emplace_back(absl::StripSuffix(name, ".weight"));
    SetJsonMember(text_, {"quantization_config", key}, JsonWriter().Strings(modules).text());
  }

  // As DeepSeek-V3's config says it, or for rows and tensors as compressed-tensors does.
  // transformers, vLLM and SGLang read both.
  absl::Status SetQuantiser(const Quantised& last) {
    std::set<std::string> strategies;
    for (const Item& scales : items_) {
      const Item* weight = scales.blocks.size() > 1 ? WeightOf(scales, items_) : nullptr;
      if (weight == nullptr) continue;
      const auto is_whole = [&](int from_end) {
        return scales.blocks.rbegin()[from_end] >= weight->shape.rbegin()[from_end];
      };
      const bool is_usual = is_whole(0) && weight->type->dtype == DType::kE4M3;
      strategies.insert(scales.name.ends_with(kScaleSuffixes[0]) ? "block"
                        : is_usual && scales.shape.size() > 1 && scales.blocks.rbegin()[1] == 1
                            ? "channel"
                        : is_usual && is_whole(1) ? "tensor"
                                                  : "");
    }
    if (strategies.size() != 1 || strategies.contains("")) {
      return Invalid(
          "no config describes the result: it can give blocks, or e4m3 by row, or e4m3 by "
          "tensor, alike for all weights; quantise them alike in the last step, or give "
          "--config none");
    }
    std::vector<std::string> others;
    for (const Item* item : weights_) {
      if (item->shape.size() > 1 && !IsScaled(*item))
        others.emplace_back(absl::StripSuffix(item->name, ".weight"));
    }
    // Many configs tie the head without saying so.
    if (!HasWeight("lm_head.") && (config_.IsTrue("tie_word_embeddings") || HasWeight("embed")))
      others.emplace_back("lm_head");
    JsonWriter json;
    if (strategies.contains("block")) {
      json.BeginObject().Key("quant_method").String("fp8").Key("fmt").String(ToString(last.to));
      json.Key("activation_scheme").String("dynamic");
      json.Key("weight_block_size").Integers(DimsView(last.blocks).last(2));
      json.Key("modules_to_not_convert").Strings(others);
    } else {
      json.BeginObject().Key("quant_method").String("compressed-tensors");
      json.Key("format").String("float-quantized").Key("quantization_status").String("compressed");
      json.Key("config_groups").BeginObject().Key("group_0").BeginObject();
      json.Key("targets").Strings({"Linear"});
      for (const bool are_weights : {true, false}) {
        json.Key(are_weights ? "weights" : "input_activations").BeginObject();
        json.Key("num_bits").Integer(8).Key("type").String("float").Key("symmetric").Bool(true);
        json.Key("strategy").String(are_weights ? *strategies.begin() : "token");
        json.Key("dynamic").Bool(!are_weights).End();
      }
      if (HasWeight("language_model.") || std::ranges::any_of(others, IsOfATower)) {
        for (const std::string& module : std::vector(others))
          others.push_back(UnderAnyWrappers(module));
      }
      json.End().End().Key("ignore").Strings(others);
    }
    SetJsonMember(text_, {"quantization_config"}, json.End().text());
    return absl::OkStatus();
  }

  void SetSizes() {
    std::map<std::string, int64_t> sizes;
    for (const Item* item : weights_) {
      if (item->resized) sizes[SizeNameOf(*item)] = item->shape[item->resized->first];
    }
    for (const auto& [name, size] : sizes) {
      // These can't change alone: other sizes follow from them.
      if (name == "head_dim" || name == "heads" || name == "kv_heads") continue;
      if (const auto key = config_.KeyOf(name); key && config_.Find(name) != size)
        SetJsonMember(text_, {*key}, absl::StrCat(size));
    }
    if (!sizes.contains("vocab")) return;
    const int64_t size = sizes["vocab"];
    const JsonValue nested = config_.json()["text_config"]["vocab_size"];
    if (nested.AsInteger().ok())
      SetJsonMember(text_, {"text_config", "vocab_size"}, absl::StrCat(size));
    const int64_t real =
        config_.Find(kUnpaddedVocabularyKey)
            .value_or(config_.Find("vocab").value_or(nested.AsInteger().value_or(size)));
    SetJsonMember(text_, {kUnpaddedVocabularyKey},
                  size > real ? std::optional(absl::StrCat(real)) : std::nullopt);
  }

  // Fails for a weight that was resized, or that fitted the old config, and doesn't fit the new.
  absl::Status CheckSizes(const ModelConfig& updated) const {
    const Item* misfit = preset_ == nullptr ? FindMisfitByLengths() : nullptr;
    for (const Item* item : weights_) {
      if (item != misfit && (Fits(*item, updated) || (!item->resized && !Fits(*item, config_))))
        continue;
      return Invalid("no config describes the result: tensor ", Quoted(item->name), " is ",
                     ShapeToString(item->shape),
                     ", which no size that dtensor can set gives it; pad or trim alike all that "
                     "share a size, or "
                     "give --config none to copy ",
                     Quoted(config_.path()), " with its old sizes");
    }
    return absl::OkStatus();
  }

 private:
  bool HasWeight(std::string_view word) const {
    return std::ranges::any_of(
        weights_, [&](const Item* item) { return absl::StrContains(item->name, word); });
  }

  bool IsScaled(const Item& item) const {
    return item.type->size() == 1 && FamilyOf(item, items_).size() > 1;
  }

  std::string SizeNameOf(const Item& item) const {
    const auto [dim, before] = *item.resized;
    const auto match = preset_ != nullptr ? preset_->Find(item.name) : std::nullopt;
    if (match && match->rule->shape && dim < std::ssize(*match->rule->shape))
      return (*match->rule->shape)[dim].text();
    if (dim == 0 && HasARowForEachToken(item.name) && !absl::StrContains(item.name, "transform."))
      return "vocab";
    // Otherwise a length says what it is only if one size has it.
    std::vector<std::string> names = {"ffn", "hidden", "vocab", "max_position_embeddings"};
    std::erase_if(names, [&](const std::string& name) { return config_.Find(name) != before; });
    const auto members = *config_.json().AsObject();
    const auto keys = std::ranges::count_if(
        members, [&](const auto& one) { return one.second.AsInteger().value_or(-1) == before; });
    return names.size() == 1 && keys <= 1 && preset_ == nullptr ? names.front() : "";
  }

  // With no preset: a weight that changed in an unknown size, or kept one that others changed.
  const Item* FindMisfitByLengths() const {
    if (config_.model_type().empty()) return nullptr;
    std::map<int64_t, int64_t> changed;
    for (const Item* item : weights_) {
      if (!item->resized || item->shape[item->resized->first] == item->resized->second) continue;
      const std::string name = SizeNameOf(*item);
      if (name.empty()) return item;
      if (name != "vocab") changed[item->resized->second] = item->shape[item->resized->first];
    }
    for (const Item* item : weights_) {
      // A gate may be fused with what it gates.
      const auto is_old = [&](int64_t length) {
        return changed.contains(length) || (length % 2 == 0 && changed.contains(length / 2));
      };
      if (item->resized ? changed.contains(item->resized->second) &&
                              changed[item->resized->second] != item->shape[item->resized->first]
                        : std::ranges::any_of(item->shape, is_old)) {
        return item;
      }
    }
    return nullptr;
  }

  bool Fits(const Item& item, const ModelConfig& config) const {
    if (const auto match = preset_ != nullptr ? preset_->Find(item.name) : std::nullopt) {
      std::optional<std::pair<int, int64_t>> other_vocabulary;
      return match->rule->CheckShape(item.shape, &config, other_vocabulary).ok() &&
             !other_vocabulary;
    }
    return !HasARowForEachToken(item.name) || item.shape.empty() ||
           config.Find("vocab").value_or(item.shape[0]) == item.shape[0];
  }

  const std::vector<Item>& items_;
  const ModelConfig& config_;
  const LayoutPreset* const preset_;
  std::vector<const Item*> weights_;
  std::string text_;
};

bool HasNewScales(const Model& model) {
  return std::ranges::any_of(model.items, [](const Item& item) { return !item.blocks.empty(); });
}

// Files have only the scales' shapes, and at best a config, to tell the blocks by.
absl::Status CheckBlocksCanBeTold(const Model& model, const ModelConfig* before) {
  for (const Item& scales : model.items) {
    const Item* weight = WeightOf(scales, model.items);
    if (weight == nullptr) continue;
    const std::optional<Blocks> real = FindBlocks(weight->shape, scales, before);
    const std::optional<Blocks> told =
        FindBlocks(weight->shape, {.shape = scales.shape}, model.usable_config());
    // Scales whose blocks nothing tells are refused by whatever would use them.
    if (!real || (!told && !model.config)) continue;
    bool is_alike = told.has_value();
    for (size_t dim = 0; is_alike && dim < real->size(); ++dim) {
      const int64_t length = weight->shape[dim];
      is_alike = std::min((*real)[dim], length) == std::min((*told)[dim], length);
    }
    if (is_alike) continue;
    return Invalid("the scales ", Quoted(scales.name), " are for blocks of ", ShapeToString(*real),
                   ", but would be read as for others; use one size of block, and give a config "
                   "to keep it in");
  }
  return absl::OkStatus();
}

absl::Status EditConfig(const CastLog& casts, Model& model) {
  const bool is_resized =
      std::ranges::any_of(model.items, [](const Item& item) { return item.resized.has_value(); });
  // These say again what the config says.
  if (!casts.dequantised.empty() && std::ranges::none_of(model.items, [&](const Item& item) {
        return WeightOf(item, model.items) != nullptr;
      })) {
    model.outdated_files.emplace_back("hf_quant_config.json");
  }
  if (is_resized && model.config && model.config_name != "params.json")
    model.outdated_files.emplace_back("params.json");
  if (!model.config || (casts.targets.empty() && !is_resized && !HasNewScales(model)))
    return absl::OkStatus();
  const std::string path = model.config->path();
  ConfigUpdate update(model);
  update.SetDType(casts.targets);
  update.SetQuantisation(casts.dequantised);
  if (HasNewScales(model)) model.stale_config = update.SetQuantiser(model.quantised.back());
  if (std::ranges::any_of(model.items, [](const Item& item) {
        return !item.blocks.empty() && item.name.ends_with("_scale") &&
               absl::StrContains(item.name, ".experts.");
      })) {
    model.warnings.emplace_back(
        "transformers loads float8 experts only by block; by row or tensor they are for inference "
        "servers");
  }
  DT_ASSIGN_OR_RETURN(ModelConfig updated, ModelConfig::Parse(update.text(), path));
  if (is_resized) {
    update.SetSizes();
    DT_ASSIGN_OR_RETURN(ModelConfig resized, ModelConfig::Parse(update.text(), path));
    model.stale_config.Update(update.CheckSizes(resized));
    if (model.stale_config.ok()) updated = std::move(resized);
  }
  if (updated.text() != model.config->text()) model.made_files[model.config_name] = updated.text();
  model.config = std::move(updated);
  return absl::OkStatus();
}

}  // namespace

absl::Status UpdateConfig(const CastLog& casts, Model& model) {
  if (!HasNewScales(model)) return EditConfig(casts, model);
  const std::optional<ModelConfig> before = model.config;
  DT_RETURN_IF_ERROR(EditConfig(casts, model));
  model.unstorable = CheckBlocksCanBeTold(model, before ? &*before : nullptr);
  return absl::OkStatus();
}

}  // namespace dtensor::models
