#include "dtensor/models/internal/hugging_face_config.h"

#include <algorithm>

#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/shape_check.h"

namespace dtensor::models {
namespace {

// What params.json leaves unsaid, from the configs that Meta has published for these models.
struct ScaledModel {
  int64_t hidden;
  int64_t layers;
  double rope_factor;
};
constexpr ScaledModel kScaledModels[] = {
    {2048, 16, 32},   // Llama 3.2 1B
    {3072, 28, 32},   // Llama 3.2 3B
    {4096, 32, 8},    // Llama 3.1 8B
    {8192, 80, 8},    // Llama 3.1 and 3.3 70B
    {16384, 126, 8},  // Llama 3.1 405B
};
constexpr int64_t kScaledContext = 131072;
constexpr int64_t kUnscaledContext = 8192;
constexpr int64_t kLlama3Vocabulary = 128256;

const ScaledModel* FindScaledModel(const ModelConfig& config) {
  const ScaledModel* found = std::ranges::find_if(kScaledModels, [&](const ScaledModel& model) {
    return config.Find("hidden") == model.hidden && config.Find("layers") == model.layers;
  });
  return found != std::end(kScaledModels) && config.IsTrue("use_scaled_rope") ? found : nullptr;
}

// The other numbers are constants of Meta's reference code.
absl::Status WriteRopeScaling(const ModelConfig& config, JsonWriter& json) {
  const JsonValue& params = config.json();
  absl::StatusOr<double> factor = params["rope_scaling_factor"].AsNumber();
  if (const ScaledModel* known = FindScaledModel(config); known != nullptr && !factor.ok())
    factor = known->rope_factor;
  if (!factor.ok()) {
    return Invalid(Quoted(config.path()),
                   " has use_scaled_rope but no rope factor, and is of no size that dtensor knows; "
                   "add \"rope_scaling_factor\": 8 for a model like Llama 3.1, or 32 for one like "
                   "Llama 3.2 1B and 3B");
  }
  json.BeginObject().Key("rope_type").String("llama3").Key("factor").Number(*factor);
  json.Key("low_freq_factor").Number(1);
  json.Key("high_freq_factor").Number(params["rope_high_freq_factor"].AsNumber().value_or(4));
  json.Key("original_max_position_embeddings").Integer(kUnscaledContext).End();
  return absl::OkStatus();
}

std::optional<int64_t> ContextLength(const ModelConfig& config) {
  for (const char* key : {"max_position_embeddings", "max_seq_len"}) {
    if (const std::optional<int64_t> length = config.Find(key)) return length;
  }
  if (FindScaledModel(config) != nullptr) return kScaledContext;
  const bool is_llama3 = config.Find("vocab") == kLlama3Vocabulary &&
                         !config.IsTrue("use_scaled_rope") && config.Find("rope_theta") == 500000;
  return is_llama3 ? std::optional(kUnscaledContext) : std::nullopt;
}

}  // namespace

absl::Status AddHuggingFaceConfig(Model& model) {
  if (model.usable_config() == nullptr || !model.config->is_params()) return absl::OkStatus();
  // The new config must not promise other shapes than the tensors have.
  model.config_is_given = true;
  absl::Status shortfall;
  DT_RETURN_IF_ERROR(CheckShapes(model, shortfall));
  const ModelConfig& config = *model.config;
  const JsonValue& params = config.json();
  // params.json gives these only as formulas, or as -1.
  const Item* embedding = FindItem(model.items, "model.embed_tokens.weight");
  const Item* gate = FindItem(model.items, "model.layers.0.mlp.gate_proj.weight");
  if (embedding == nullptr || gate == nullptr || embedding->shape.empty() || gate->shape.empty()) {
    model.warnings.emplace_back("no config.json was made, since the model is not whole");
    return absl::OkStatus();
  }
  for (const char* key : {"yarn", "llama_4_scaling", "rope_scaling"}) {
    if (!params[key].is_object()) continue;
    return Invalid(Quoted(config.path()), " has ", Quoted(key),
                   ", which dtensor can't translate; give the model's config.json with --config");
  }
  // Where a file leaves out this or norm_eps, it means the default of Meta's reference code.
  const double theta = params["rope_theta"].AsNumber().value_or(10000);
  const std::optional<int64_t> window = config.Find("sliding_window");

  JsonWriter json;
  json.BeginObject(JsonWriter::kLinePerItem);
  json.Key("architectures").Strings({window ? "MistralForCausalLM" : "LlamaForCausalLM"});
  json.Key("model_type").String(window ? "mistral" : "llama");
  if (window) json.Key("sliding_window").Integer(*window);
  for (const auto [key, name] : {std::pair{"hidden_size", "hidden"},
                                 {"num_hidden_layers", "layers"},
                                 {"num_attention_heads", "heads"},
                                 {"num_key_value_heads", "kv_heads"},
                                 {"head_dim", "head_dim"}}) {
    DT_ASSIGN_OR_RETURN(const int64_t value, Size::Parse(name)->Evaluate(&config));
    json.Key(key).Integer(value);
  }
  json.Key("intermediate_size").Integer(gate->shape[0]);
  json.Key("vocab_size").Integer(embedding->shape[0]);
  const std::optional<int64_t> context = ContextLength(config);
  if (context) json.Key("max_position_embeddings").Integer(*context);
  json.Key("hidden_act").String("silu");
  json.Key("rms_norm_eps").Number(params["norm_eps"].AsNumber().value_or(1e-5));
  json.Key("rope_theta").Number(theta);
  if (config.IsTrue("use_scaled_rope"))
    DT_RETURN_IF_ERROR(WriteRopeScaling(config, json.Key("rope_scaling")));
  json.Key("attention_bias")
      .Bool(FindItem(model.items, "model.layers.0.self_attn.q_proj.bias") != nullptr);
  json.Key("tie_word_embeddings").Bool(FindItem(model.items, "lm_head.weight") == nullptr);
  std::string text = json.End().text() + "\n";

  model.warnings.push_back(absl::StrCat("params.json has no token ids",
                                        context ? "" : " or context length",
                                        "; add those to the config.json that is made from it"));
  model.config_name = "config.json";
  model.made_files[model.config_name] = text;
  DT_ASSIGN_OR_RETURN(model.config, ModelConfig::Parse(std::move(text), config.path()));
  return absl::OkStatus();
}

}  // namespace dtensor::models
