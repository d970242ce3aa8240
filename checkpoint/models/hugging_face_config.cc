#include "dtensor/checkpoint/models/hugging_face_config.h"

#include "dtensor/checkpoint/models/shape_check.h"
#include "dtensor/placement/json_writer.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

// What Meta's reference code does for "use_scaled_rope".
void WriteRopeScaling(const JsonValue& params, JsonWriter& json) {
  json.BeginObject().Key("rope_type").String("llama3");
  json.Key("factor").Number(params["rope_scaling_factor"].AsNumber().value_or(8));
  json.Key("low_freq_factor").Number(1);
  json.Key("high_freq_factor").Number(params["rope_high_freq_factor"].AsNumber().value_or(4));
  json.Key("original_max_position_embeddings").Integer(8192).End();
}

}  // namespace

absl::Status AddHuggingFaceConfig(Contents& contents) {
  if (!contents.config || !contents.config->is_params()) return absl::OkStatus();
  // The new config must not promise other shapes than the tensors have.
  contents.config_is_given = true;
  DT_RETURN_IF_ERROR(CheckShapesAgainstConfig(contents));
  const ModelConfig& config = *contents.config;
  const JsonValue& params = config.json();
  // params.json gives these only as formulas, or as -1.
  const Item* embedding = FindItem(contents.items, "model.embed_tokens.weight");
  const Item* gate = FindItem(contents.items, "model.layers.0.mlp.gate_proj.weight");
  if (embedding == nullptr || gate == nullptr || embedding->shape.empty() || gate->shape.empty()) {
    contents.warnings.emplace_back("no config.json was made, since the model is not whole");
    return absl::OkStatus();
  }
  const bool is_scaled = params["use_scaled_rope"].AsBool().value_or(false);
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
  json.Key("max_position_embeddings")
      .Integer(config.Find("max_seq_len")
                   .value_or(is_scaled       ? 131072
                             : theta > 10000 ? 8192
                                             : 4096));
  json.Key("hidden_act").String("silu");
  json.Key("rms_norm_eps").Number(params["norm_eps"].AsNumber().value_or(1e-5));
  json.Key("rope_theta").Number(theta);
  if (is_scaled) WriteRopeScaling(params, json.Key("rope_scaling"));
  json.Key("attention_bias")
      .Bool(FindItem(contents.items, "model.layers.0.self_attn.q_proj.bias") != nullptr);
  json.Key("tie_word_embeddings").Bool(FindItem(contents.items, "lm_head.weight") == nullptr);
  std::string text = json.End().text() + "\n";

  contents.warnings.push_back(
      absl::StrCat("params.json has no token ids or context length",
                   is_scaled ? ", and may lack the rope factor" : "",
                   "; check those in the config.json that is made from it"));
  std::erase_if(contents.companions, [](auto& file) { return file.name == "config.json"; });
  contents.companions.push_back({"config.json", "", text});
  DT_ASSIGN_OR_RETURN(contents.config, ModelConfig::Parse(std::move(text), config.path()));
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
