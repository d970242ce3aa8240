#include "dtensor/models/internal/layout_preset.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/mesh/internal/axis_role.h"
#include "dtensor/models/presets.h"

namespace dtensor::models {
namespace {

using Rule = LayoutPreset::Rule;

constexpr auto kAxes = [] {
  std::array<std::string_view, std::size(kAxisNames)> names;
  std::ranges::copy(kAxisNames | std::views::keys, names.begin());
  return names;
}();
// In the order of their enums.
constexpr std::string_view kParts[] = {"query", "kv", "equal"};
constexpr std::string_view kStages[] = {"layer", "first", "last", "embedding", "head", "all"};

absl::StatusOr<int> ReadWord(const JsonValue& json, absl::Span<const std::string_view> words) {
  DT_ASSIGN_OR_RETURN(const std::string word, json.AsString());
  const auto* found = std::ranges::find(words, word);
  if (found != words.end()) return static_cast<int>(found - words.begin());
  return json.Fail(absl::StrCat(Quoted(word), " is not one of ", absl::StrJoin(words, ", ")));
}

// A list, or one value by itself.
std::vector<JsonValue> OneOrMore(const JsonValue& json) {
  return json.is_list() ? *json.AsList() : std::vector<JsonValue>{json};
}

absl::StatusOr<LayoutPreset::TpCut> ReadCut(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"shard", "parts", "head_dim", "length", "unit"}));
  LayoutPreset::TpCut cut{};
  DT_ASSIGN_OR_RETURN(cut.dim, json["shard"].AsInt());
  for (const auto& [key, size] : {std::pair{"head_dim", &cut.head_dim}, {"length", &cut.length}}) {
    if (!json.Find(key)) continue;
    DT_ASSIGN_OR_RETURN(*size, Size::Read(json[key]));
  }
  DT_ASSIGN_OR_RETURN(cut.unit, json.Find("unit") ? json["unit"].AsInteger() : 1);
  if (!json.Find("parts")) return cut;
  for (const JsonValue& item : OneOrMore(json["parts"])) {
    DT_ASSIGN_OR_RETURN(const int part, ReadWord(item, kParts));
    cut.parts.push_back(static_cast<LayoutPreset::Part>(part));
  }
  const int64_t equal = std::ranges::count(cut.parts, LayoutPreset::Part::kEqual);
  if (equal == 0 || equal == std::ssize(cut.parts)) return cut;
  return json["parts"].Fail("equal parts can't be mixed with heads");
}

absl::StatusOr<std::vector<std::string>> ReadWords(const JsonValue& json, std::string_view key) {
  return json.Find(key) ? json[key].AsListOf(&JsonValue::AsString) : std::vector<std::string>();
}

absl::StatusOr<bool> ReadFlag(const JsonValue& json, std::string_view key, bool usual) {
  return json.Find(key) ? json[key].AsBool() : usual;
}

absl::StatusOr<Rule> ReadRule(const JsonValue& json) {
  DT_RETURN_IF_ERROR(
      json.CheckKeys({"match", "for", "vectors", "shape", "tp", "fsdp", "ep", "pp"}));
  Rule rule;
  DT_ASSIGN_OR_RETURN(rule.model_types, ReadWords(json, "for"));
  DT_ASSIGN_OR_RETURN(rule.is_for_vectors, ReadFlag(json, "vectors", false));
  DT_ASSIGN_OR_RETURN(rule.fsdp, ReadFlag(json, "fsdp", true));
  DT_ASSIGN_OR_RETURN(rule.ep, ReadFlag(json, "ep", false));
  for (const JsonValue& item : OneOrMore(json["match"])) {
    DT_ASSIGN_OR_RETURN(const std::string text, item.AsString());
    for (const char* prefix : {"", "*."}) {
      DT_ASSIGN_OR_RETURN(NamePattern pattern, item.Locate(NamePattern::Parse(prefix + text)));
      rule.match.push_back(std::move(pattern));
    }
  }
  if (const auto shape = json.Find("shape")) {
    DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, shape->AsList());
    rule.shape.emplace();
    for (const JsonValue& item : items) {
      DT_ASSIGN_OR_RETURN(Size size, Size::Read(item));
      rule.shape->push_back(std::move(size));
    }
  }
  if (const auto tp = json.Find("tp")) {
    for (const JsonValue& item : OneOrMore(*tp)) {
      DT_ASSIGN_OR_RETURN(rule.tp.emplace_back(), ReadCut(item));
    }
  }
  if (const auto pp = json.Find("pp")) {
    DT_ASSIGN_OR_RETURN(const int stage, ReadWord(*pp, kStages));
    rule.stage = static_cast<LayoutPreset::Stage>(stage);
  }
  return rule;
}

absl::StatusOr<LayoutPreset::Need> ReadNeed(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"any", "if"}));
  LayoutPreset::Need need;
  DT_ASSIGN_OR_RETURN(need.names, json["any"].AsListOf(&JsonValue::AsString));
  DT_ASSIGN_OR_RETURN(need.conditions, ReadWords(json, "if"));
  return need;
}

}  // namespace

absl::Status Rule::CheckShape(DimsView found, const ModelConfig* config,
                              std::optional<std::pair<int, int64_t>>& other_vocabulary) const {
  if (!shape) return absl::OkStatus();
  bool agrees = found.size() == shape->size();
  std::vector<std::string> expected;
  for (int dim = 0; dim < std::ssize(*shape); ++dim) {
    const Size& size = (*shape)[dim];
    const absl::StatusOr<int64_t> value = size.Evaluate(config);
    expected.push_back(value.ok() ? absl::StrCat(*value) : "?");
    if (!agrees || !value.ok() || *value == found[dim]) continue;
    agrees = size.text() == "vocab";
    other_vocabulary = {dim, *value};
  }
  if (agrees) return absl::OkStatus();
  return Invalid("its shape is ", ShapeToString(found), ", but ",
                 config != nullptr ? "the config " + Quoted(config->path()) : "the preset",
                 " gives it ", absl::StrJoin(expected, "x"));
}

absl::StatusOr<LayoutPreset> LayoutPreset::Parse(std::string name, std::string_view text) {
  DT_ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(text));
  DT_RETURN_IF_ERROR(json.CheckVersion(1));
  DT_RETURN_IF_ERROR(json.CheckKeys({"version", "about", "model_types", "axes", "layer",
                                     "inputs_first", "towers", "tensors", "needs", "defaults"}));
  LayoutPreset preset{.name = std::move(name), .axes = {std::begin(kAxes), std::end(kAxes)}};
  DT_ASSIGN_OR_RETURN(preset.model_types, ReadWords(json, "model_types"));
  DT_ASSIGN_OR_RETURN(preset.towers, ReadWords(json, "towers"));
  DT_ASSIGN_OR_RETURN(preset.has_inputs_first, ReadFlag(json, "inputs_first", false));
  if (const auto axes = json.Find("axes")) {
    preset.axes.clear();
    for (const JsonValue& item : OneOrMore(*axes)) {
      DT_ASSIGN_OR_RETURN(const int axis, ReadWord(item, kAxes));
      preset.axes.emplace_back(kAxes[axis]);
    }
  }
  if (const auto layer = json.Find("layer")) {
    DT_ASSIGN_OR_RETURN(preset.layer, layer->AsString());
  }
  if (preset.layer.empty()) std::erase(preset.axes, "pp");
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, json["tensors"].AsList());
  for (const JsonValue& item : items) {
    DT_ASSIGN_OR_RETURN(preset.rules.emplace_back(), ReadRule(item));
  }
  for (const JsonValue& item :
       json.Find("needs") ? OneOrMore(json["needs"]) : std::vector<JsonValue>()) {
    DT_ASSIGN_OR_RETURN(preset.needs.emplace_back(), ReadNeed(item));
  }
  return preset;
}

const std::vector<LayoutPreset>& LayoutPreset::OfModels() {
  static const std::vector<LayoutPreset> presets = [] {
    std::vector<LayoutPreset> parsed;
    for (const Preset& known : AllPresets()) {
      if (known.is_layout() && known.name != "auto")
        parsed.push_back(*Parse(std::string(known.name), known.text));
    }
    std::erase_if(parsed, [](const LayoutPreset& one) { return one.model_types.empty(); });
    return parsed;
  }();
  return presets;
}

const LayoutPreset* LayoutPreset::For(const ModelConfig* config) {
  if (config == nullptr) return nullptr;
  const std::string type = config->is_params() ? "llama" : config->model_type();
  for (const LayoutPreset& preset : OfModels()) {
    if (std::ranges::count(preset.model_types, type) > 0) return &preset;
  }
  return nullptr;
}

std::optional<LayoutPreset::Layer> LayoutPreset::LayerOf(std::string_view tensor) const {
  if (layer.empty()) return std::nullopt;
  std::string_view previous;
  for (const std::string_view word : absl::StrSplit(tensor, '.')) {
    if (std::ranges::count(towers, word) > 0) break;
    if (uint32_t number = 0; previous == layer && absl::SimpleAtoi(word, &number)) {
      const size_t begin = word.data() - tensor.data();
      return Layer{number, begin, begin + word.size()};
    }
    previous = word;
  }
  return std::nullopt;
}

std::optional<LayoutPreset::Match> LayoutPreset::Find(std::string_view tensor,
                                                      std::string_view model_type) const {
  static const Rule kOfTowers{.stage = Stage::kFirst};
  std::optional<int64_t> number;
  if (const std::optional<Layer> found = LayerOf(tensor)) number = found->number;
  if (!number && !towers.empty()) {
    for (const std::string_view word : absl::StrSplit(tensor, '.')) {
      if (std::ranges::count(towers, word) > 0) return Match{&kOfTowers, number};
    }
  }
  for (const Rule& rule : rules) {
    if (!layer.empty() && (rule.stage == Stage::kLayer) != number.has_value()) continue;
    if (!rule.model_types.empty() && std::ranges::count(rule.model_types, model_type) == 0)
      continue;
    for (const NamePattern& pattern : rule.match) {
      if (pattern.Matches(tensor)) return Match{&rule, number};
    }
  }
  return std::nullopt;
}

}  // namespace dtensor::models
