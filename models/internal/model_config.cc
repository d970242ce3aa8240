#include "dtensor/models/internal/model_config.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/base/internal/paths.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/presets.h"

namespace dtensor::models {
namespace {

// After a key of the name itself, the first of these that has a value counts.
constexpr std::pair<std::string_view, std::string_view> kMeanings[] = {
    {"hidden", "hidden_size"},
    {"hidden", "n_embd"},
    {"hidden", "dim"},
    {"heads", "num_attention_heads"},
    {"heads", "n_head"},
    {"heads", "n_heads"},
    {"heads", "num_heads"},
    {"kv_heads", "num_key_value_heads"},
    {"kv_heads", "n_kv_heads"},
    {"kv_heads", "heads"},
    {"head_dim", "hidden / heads"},
    {"layers", "num_hidden_layers"},
    {"layers", "n_layer"},
    {"layers", "n_layers"},
    {"ffn", "intermediate_size"},
    {"ffn", "hidden_dim"},
    {"ffn", "n_inner"},
    {"ffn", "4 * n_embd"},
    {"vocab", "vocab_size"},
    {"query_head_dim", "qk_nope_head_dim + qk_rope_head_dim"},
    {"query_head_dim", "head_dim"},
    {"value_head_dim", "v_head_dim"},
    {"value_head_dim", "head_dim"},
    {"experts", "num_experts"},
    {"experts", "n_routed_experts"},
    {"experts", "num_local_experts"},
    {"experts", "moe_num_experts"},
    {"expert_ffn", "moe_intermediate_size"},
    {"expert_ffn", "expert_ffn_hidden_size"},
    {"expert_ffn", "ffn"},
};

// These keep a gate beside each query head.
bool HasGatedQueries(const ModelConfig& config) {
  return std::ranges::any_of(config.model_types(), [](const std::string& type) {
    return type == "qwen3_next" || type.starts_with("qwen3_5");
  });
}

std::optional<int64_t> CountIn(const JsonValue& json, std::string_view key) {
  const std::optional<JsonValue> found = json.Find(key);
  const int64_t count = found ? found->AsInteger().value_or(0) : 0;
  return count > 0 ? std::optional(count) : std::nullopt;
}

std::optional<JsonValue> ItemOf(const JsonValue& json, std::string_view key, int64_t index) {
  const std::optional<JsonValue> found = json.Find(key);
  const std::vector<JsonValue> items =
      found && found->is_list() ? *found->AsList() : std::vector<JsonValue>();
  return index < std::ssize(items) ? std::optional(items[index]) : std::nullopt;
}

// Laguna lists each layer's heads, and Gemma 4 has other heads where it attends to all tokens.
std::optional<int64_t> CountInLayer(const JsonValue& json, std::string_view key, int64_t layer) {
  if (key == "num_attention_heads") {
    const std::optional<JsonValue> own = ItemOf(json, "num_attention_heads_per_layer", layer);
    return own && own->AsInteger().value_or(0) > 0 ? std::optional(*own->AsInteger())
                                                   : std::nullopt;
  }
  const std::optional<int64_t> global =
      key == "head_dim" ? CountIn(json, "global_head_dim")
      : key == "num_key_value_heads" && json["attention_k_eq_v"].AsBool().value_or(false)
          ? CountIn(json, "num_global_key_value_heads")
          : std::nullopt;
  const std::optional<JsonValue> type = global ? ItemOf(json, "layer_types", layer) : std::nullopt;
  return type && type->AsString().value_or("") == "full_attention" ? global : std::nullopt;
}

// A section leaves out what equals the default of its class.
std::optional<int64_t> DefaultOf(std::string_view model_type, std::string_view key) {
  static const JsonValue defaults = (*JsonValue::Parse(FindPreset("auto")->text))["defaults"];
  const std::optional<JsonValue> of_type = defaults.Find(model_type);
  return of_type ? CountIn(*of_type, key) : std::nullopt;
}

std::optional<JsonValue> SectionOf(const JsonValue& json, std::initializer_list<const char*> keys) {
  for (const JsonValue& outer : {json, json["thinker_config"]}) {
    for (const char* key : keys) {
      if (std::optional<JsonValue> found = outer.Find(key); found && found->is_object())
        return found;
    }
  }
  return std::nullopt;
}

// save_pretrained keeps any key that it was given.
bool IsIgnored(const ModelConfig& config, std::string_view key) {
  return key == "intermediate_size" &&
         (config.model_type() == "gpt2" || config.model_type() == "gpt_bigcode");
}

// Reads sums of products of numbers, names and brackets. A missing value is a NotFound.
class Evaluator {
 public:
  // Without `needs_values`, only the syntax is checked.
  Evaluator(std::string_view text, const ModelConfig* config, bool needs_values)
      : text_(text), rest_(text), config_(config), needs_values_(needs_values) {}

  absl::StatusOr<int64_t> Whole() {
    DT_ASSIGN_OR_RETURN(const int64_t value, Sum(0));
    return absl::StripAsciiWhitespace(rest_).empty() ? absl::StatusOr<int64_t>(value) : Malformed();
  }

 private:
  absl::Status Malformed() const {
    return Invalid(Quoted(text_), " is not a size; use numbers, config keys, + - * / and brackets");
  }

  bool Take(std::string_view symbol) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, symbol);
  }

  absl::StatusOr<int64_t> Sum(int depth) {
    DT_ASSIGN_OR_RETURN(int64_t value, Product(depth));
    for (bool adds = false; (adds = Take("+")) || Take("-");) {
      DT_ASSIGN_OR_RETURN(const int64_t term, Product(depth));
      if (adds ? __builtin_add_overflow(value, term, &value)
               : __builtin_sub_overflow(value, term, &value)) {
        return Invalid(Quoted(text_), " overflows");
      }
    }
    return value;
  }

  absl::StatusOr<int64_t> Product(int depth) {
    DT_ASSIGN_OR_RETURN(int64_t value, Factor(depth));
    for (bool multiplies = false; (multiplies = Take("*")) || Take("/");) {
      DT_ASSIGN_OR_RETURN(const int64_t factor, Factor(depth));
      if (multiplies) {
        if (__builtin_mul_overflow(value, factor, &value)) {
          return Invalid(Quoted(text_), " overflows");
        }
      } else if (needs_values_) {
        if (factor <= 0 || value % factor != 0) {
          return Invalid("in ", Quoted(text_), ", ", factor, " doesn't divide ", value);
        }
        value /= factor;
      }
    }
    return value;
  }

  absl::StatusOr<int64_t> Factor(int depth) {
    constexpr int kDeepest = 32;
    if (depth < kDeepest && Take("(")) {
      DT_ASSIGN_OR_RETURN(const int64_t value, Sum(depth + 1));
      return Take(")") ? absl::StatusOr<int64_t>(value) : Malformed();
    }
    const auto end =
        std::ranges::find_if(rest_, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; });
    const std::string_view word(rest_.begin(), end);
    rest_.remove_prefix(word.size());
    if (word.empty()) return Malformed();
    if (absl::ascii_isdigit(word.front())) return ParseInteger(word, "the size");
    if (!needs_values_) return 1;
    if (config_ == nullptr) {
      return Invalid("it needs the model's ", word,
                     ", and there is no config.json or params.json beside the weights; give one "
                     "with --config");
    }
    if (const std::optional<int64_t> value = config_->Find(word)) return *value;
    return Invalid("it needs the model's ", word, ", which ", Quoted(config_->path()),
                   " doesn't give; add it, or give another with --config");
  }

  const std::string_view text_;
  std::string_view rest_;
  const ModelConfig* const config_;
  const bool needs_values_;
};

}  // namespace

std::string ModelConfig::NameIn(const std::string& folder) {
  for (const char* name : {"config.json", "params.json", "huggingface/config.json"}) {
    std::error_code error;
    const std::string path = folder + "/" + name;
    if (PathExists(path) || std::filesystem::is_symlink(path, error)) return name;
  }
  return "";
}

absl::StatusOr<ModelConfig> ModelConfig::Load(const std::string& path) {
  const PathScope scope;
  if (IsFolder(path)) {
    const std::string name = NameIn(path);
    if (name.empty()) return Invalid(Quoted(path), " has no config.json or params.json");
    return Load(std::filesystem::path(path) / name);
  }
  DT_ASSIGN_OR_RETURN(std::string text, ReadDocumentFile(path));
  return Parse(std::move(text), path);
}

absl::StatusOr<ModelConfig> ModelConfig::Parse(std::string text, std::string path) {
  absl::StatusOr<JsonValue> json = JsonValue::Parse(text);
  if (!json.ok()) {
    // Python writes these where JSON has no word.
    const std::string finite =
        absl::StrReplaceAll(text, {{"-Infinity", "null"}, {"Infinity", "null"}, {"NaN", "null"}});
    if (auto lenient = JsonValue::ParseMachineWritten(finite); lenient.ok()) json = *lenient;
  }
  DT_RETURN_IF_ERROR(
      WithContext(json.ok() ? json->AsObject().status() : json.status(), Quoted(path)));
  File file{std::move(text), *std::move(json), std::move(path)};
  file.text_section = SectionOf(file.json, {"text_config", "llm_config"});
  for (const JsonValue& part : {file.text_section.value_or(file.json), file.json}) {
    const std::string type = part["model_type"].AsString().value_or("");
    if (!type.empty() && std::ranges::count(file.model_types, type) == 0)
      file.model_types.push_back(type);
  }
  return ModelConfig(std::make_shared<const File>(std::move(file)));
}

ModelConfig ModelConfig::For(std::string_view tensor) const {
  ModelConfig config(file_);
  if (IsOfATower(tensor)) {
    const bool hears = absl::StrContains(tensor, "audio") || absl::StrContains(tensor, "speech");
    config.section_ = SectionOf(json(), {hears ? "audio_config" : "vision_config"});
    config.is_of_tower_ = config.section_.has_value();
  }
  if (!config.section_ && !json().Find("num_attention_heads"))
    config.section_ = file_->text_section;
  if (const auto layer = FindLayer(tensor)) config.layer_ = layer->second;
  return config;
}

std::string ModelConfig::model_type() const { return json()["model_type"].AsString().value_or(""); }

bool ModelConfig::is_params() const { return model_type().empty() && json().Find("n_heads"); }

std::optional<int64_t> ModelConfig::ValueOf(std::string_view key) const {
  const JsonValue& own = section_ ? *section_ : json();
  std::optional<int64_t> value = layer_ ? CountInLayer(own, key, *layer_) : std::nullopt;
  if (!value) value = CountIn(own, key);
  if (value || !section_ || is_of_tower_) return value;
  if (!own.Find(key) && !model_types().empty()) value = DefaultOf(model_types().front(), key);
  return value ? value : CountIn(json(), key);
}

std::optional<int64_t> ModelConfig::Find(std::string_view name) const {
  if (const std::optional<int64_t> value = ValueOf(name)) return value;
  const bool is_gated = name == "query_head_dim" && !is_of_tower_ && HasGatedQueries(*this);
  for (const auto& [known, meaning] : kMeanings) {
    if (known != name || IsIgnored(*this, meaning)) continue;
    const auto value = Evaluator(is_gated ? "2 * head_dim" : meaning, this, true).Whole();
    if (value.ok()) return *value;
  }
  return std::nullopt;
}

std::optional<std::string> ModelConfig::KeyOf(std::string_view name) const {
  if (json().Find(name)) return std::string(name);
  for (const auto& [known, meaning] : kMeanings) {
    if (known == name && json().Find(meaning) && !IsIgnored(*this, meaning))
      return std::string(meaning);
  }
  if (name == "ffn" && json().Find("n_embd")) return "n_inner";
  return std::nullopt;
}

std::optional<int64_t> ModelConfig::ScaleBlock(int dim_from_end) const {
  const auto sizes =
      json()["quantization_config"]["weight_block_size"].AsListOf(&JsonValue::AsInteger);
  if (!sizes.ok() || dim_from_end >= std::ssize(*sizes)) return std::nullopt;
  const int64_t size = sizes->rbegin()[dim_from_end];
  return size > 0 ? std::optional(size) : std::nullopt;
}

bool IsOfATower(std::string_view name) {
  return std::ranges::any_of(std::array{"vision", "visual", "audio", "speech", "projector"},
                             [&](const char* word) { return absl::StrContains(name, word); });
}

std::optional<std::pair<std::string_view, int64_t>> FindLayer(std::string_view name) {
  std::string_view before;
  for (const std::string_view word : absl::StrSplit(name, '.')) {
    const bool is_list = before == "layers" || before == "layer" || before == "h" ||
                         before == "blocks" || before == "block";
    if (int number = 0; is_list && absl::SimpleAtoi(word, &number) && number >= 0)
      return std::pair(name.substr(0, word.data() - name.data()), int64_t{number});
    before = word;
  }
  return std::nullopt;
}

absl::StatusOr<Size> Size::Read(const JsonValue& json) {
  if (json.is_string()) return json.Locate(Parse(*json.AsString()));
  DT_ASSIGN_OR_RETURN(const int64_t value, json.AsInteger());
  if (value < 0) return json.Fail("a size can't be negative");
  return Size(absl::StrCat(value));
}

absl::StatusOr<Size> Size::Parse(std::string text) {
  DT_RETURN_IF_ERROR(Evaluator(text, nullptr, false).Whole().status());
  return Size(std::move(text));
}

absl::StatusOr<int64_t> Size::Evaluate(const ModelConfig* config) const {
  DT_ASSIGN_OR_RETURN(const int64_t value, Evaluator(text_, config, true).Whole());
  if (value < 0) return Invalid(Quoted(text_), " is negative");
  return value;
}

}  // namespace dtensor::models
