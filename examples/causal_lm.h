// Llama, Qwen 3 and Qwen3-MoE, built from a Hugging Face folder's config.json, and the plan that
// spreads them over any mesh. Their parameters have the names that transformers gives them in
// memory.

#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>
#include <string>
#include <vector>

#include "dtensor/dtensor.h"

namespace causal_lm {

using namespace dtensor;

// The defaults are those of transformers.
class Config : public ConfigFile {
 public:
  explicit Config(const std::string& folder) : ConfigFile(OrThrow(Read(folder))) {
    Expect(type() == "llama" || is_qwen(), "its model_type is not llama, qwen3 or qwen3_moe");
    Expect(Text("hidden_act", "silu") == "silu", "its hidden_act is not silu");
    Expect(Number("attention_dropout", 0) == 0, "it has attention_dropout");
    Expect(!Has("quantization_config"), "it is quantised; cast it with dtensor reshard");
  }

  std::string type() const { return Text("model_type"); }
  bool is_qwen() const { return type() == "qwen3" || type() == "qwen3_moe"; }
  int64_t width() const { return Integer("hidden_size"); }
  int64_t layers() const { return Integer("num_hidden_layers"); }
  double epsilon() const { return Number("rms_norm_eps", 1e-6); }

  nn::SelfAttentionOptions AttentionOf(int64_t layer) const {
    const int64_t heads = Integer("num_attention_heads");
    Expect(heads > 0, "it has no heads");
    const int64_t head_dim = Integer("head_dim", type() == "qwen3" ? 128 : width() / heads);
    return {.heads = heads,
            .key_heads = Integer("num_key_value_heads", !is_qwen()          ? heads
                                                        : type() == "qwen3" ? 32
                                                                            : 4),
            .head_dim = head_dim,
            .bias = Flag("attention_bias", false),
            .rotary = RotaryOptions{.frequencies = Frequencies(head_dim)},
            .attention = {.window = WindowOf(layer)},
            .head_norm_epsilon = is_qwen() ? std::optional(epsilon()) : std::nullopt};
  }

  nn::MixtureOptions mixture() const {
    return {.experts = Integer("num_experts", Integer("num_local_experts", 128)),
            .top_k = Integer("num_experts_per_tok", 8),
            .normalizes_weights = Flag("norm_topk_prob", false)};
  }

  bool HasExperts(int64_t layer) const {
    const int64_t step = Integer("decoder_sparse_step", 1);
    Expect(step > 0, "its decoder_sparse_step is less than 1");
    return type() == "qwen3_moe" && mixture().experts > 0 && (layer + 1) % step == 0 &&
           std::ranges::count(Integers("mlp_only_layers"), layer) == 0;
  }

  int64_t layers_with_experts() const {
    int64_t count = 0;
    for (int64_t layer = 0; layer < layers(); ++layer) count += HasExperts(layer) ? 1 : 0;
    return count;
  }

 private:
  void Expect(bool holds, const std::string& otherwise) const {
    if (!holds) throw std::runtime_error(path() + ": this example can't build it, as " + otherwise);
  }

  int64_t WindowOf(int64_t layer) const {
    if (!is_qwen() || !Flag("use_sliding_window", false)) return 0;
    const std::vector<std::string> kinds = Texts("layer_types");
    Expect(kinds.empty() || std::ssize(kinds) == layers(),
           "its layer_types has not one for each layer");
    const bool slides =
        type() == "qwen3_moe" || (kinds.empty() ? layer >= Integer("max_window_layers", 28)
                                                : kinds[layer] == "sliding_attention");
    return slides ? Integer("sliding_window") : 0;
  }

  std::vector<float> Frequencies(int64_t head_dim) const {
    const std::string rope = Has("rope_scaling") ? "rope_scaling." : "rope_parameters.";
    const std::string kind = Text(rope + "rope_type", Text(rope + "type", "default"));
    Expect(kind == "default" || kind == "linear" || kind == "llama3", "its rope_type is " + kind);
    const auto theta = static_cast<float>(Number(rope + "rope_theta", Number("rope_theta", 10000)));
    std::vector<float> frequencies;
    for (int64_t i = 0; i < head_dim; i += 2) {
      const double plain =
          1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(head_dim));
      // Llama 3 slows only the pairs that turn few times in the context that it was trained with.
      double kept = kind == "linear" ? 0 : 1;
      if (kind == "llama3") {
        const double turns =
            Number(rope + "original_max_position_embeddings") * plain / (2 * std::numbers::pi);
        const double low = Number(rope + "low_freq_factor"),
                     high = Number(rope + "high_freq_factor");
        kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
      }
      frequencies.push_back(
          static_cast<float>(std::lerp(plain / Number(rope + "factor", 1), plain, kept)));
    }
    return frequencies;
  }
};

// If the config has output_router_logits, one with experts gives its own as a named output.
class Block : public nn::Module {
 public:
  Block(World& world, const Config& config, int64_t layer)
      : Module(world),
        attention_norm_(Add<nn::RmsNorm>("input_layernorm", config.width(), config.epsilon())),
        attention_(Add<nn::SelfAttention>("self_attn", config.width(), config.AttentionOf(layer))),
        mlp_norm_(Add<nn::RmsNorm>("post_attention_layernorm", config.width(), config.epsilon())) {
    if (config.HasExperts(layer)) {
      if (config.Flag("output_router_logits", false))
        logits_name_ = "router_logits." + std::to_string(layer);
      mixture_ = Add<nn::MixtureOfExperts>(
          "mlp", config.width(), config.Integer("moe_intermediate_size"), config.mixture());
    } else {
      mlp_ = Add<nn::Mlp>("mlp", config.width(), config.Integer("intermediate_size"),
                          nn::MlpOptions{.bias = config.Flag("mlp_bias", false)});
    }
  }

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    const DTensor x = inputs[0] + attention_({{attention_norm_(inputs[0])}, inputs.named});
    if (mlp_) return x + mlp_(mlp_norm_(x));
    const nn::Values routed = mixture_->Call(mlp_norm_(x));
    nn::Values outputs = x + routed[0];
    if (!logits_name_.empty()) outputs.named.emplace(logits_name_, routed["router_logits"]);
    return outputs;
  }

  nn::Member<nn::RmsNorm> attention_norm_;
  nn::Member<nn::SelfAttention> attention_;
  nn::Member<nn::RmsNorm> mlp_norm_;
  nn::Member<nn::Mlp> mlp_;
  nn::Member<nn::MixtureOfExperts> mixture_;
  std::string logits_name_;
};

// From tokens [batch, position] to logits [batch, position, vocabulary]. It takes the named inputs
// of SelfAttention.
class Model : public nn::Sequential {
 public:
  Model(World& world, const Config& config) : Sequential(world), config_(config) {
    const int64_t vocabulary = config.Integer("vocab_size");
    const auto embedding = Add<nn::Embedding>("model.embed_tokens", vocabulary, config.width());
    if (config.Has("pad_token_id")) embedding->SetPaddingId(config.Integer("pad_token_id"));
    for (int64_t i = 0; i < config.layers(); ++i)
      Add<Block>("model.layers." + std::to_string(i), config, i);
    Add<nn::RmsNorm>("model.norm", config.width(), config.epsilon());
    Add<nn::Linear>("lm_head", config.width(), vocabulary, nn::LinearOptions{.bias = false});
    if (config.Flag("tie_word_embeddings", false)) Tie("lm_head.weight", embedding->weight());
  }

  // With `is_sequence_parallel`, the tensor axis cuts the positions between attention and the MLP.
  nn::ParallelPlan Plan(bool is_sequence_parallel = false) const {
    const Placement between = is_sequence_parallel ? Placement(Shard{1}) : Replicate{};
    const nn::RowwiseParallel rowwise{.output = between};
    const nn::PrepareInput gather_once{.positional = {{.desired = Replicate{}}}};
    nn::ParallelPlan plan = {{"model.embed_tokens", rowwise},
                             {"**.self_attn", gather_once},
                             {"**.[qkv]_proj", nn::ColwiseParallel()},
                             {"**.o_proj", rowwise},
                             {"lm_head", nn::ColwiseParallel()}};
    for (int64_t i = 0; i < config_.layers(); ++i) {
      const std::string mlp = "model.layers." + std::to_string(i) + ".mlp";
      if (config_.HasExperts(i)) {
        plan.emplace_back(mlp, nn::ExpertParallel{.output = between});
      } else {
        plan.insert(plan.end(), {{mlp, gather_once},
                                 {mlp + ".gate_proj", nn::ColwiseParallel()},
                                 {mlp + ".up_proj", nn::ColwiseParallel()},
                                 {mlp + ".down_proj", rowwise}});
      }
    }
    return plan;
  }

  // Each rank reads its own pieces, in the model's dtype.
  void LoadFolder(const std::string& folder) {
    LoadOptions options{.converts_floats = true};
    if (config_.layers_with_experts() > 0) options.transforms = {"stack-experts"};
    const Checkpoint outline = OrThrow(OutlineCheckpoint(folder, options));
    for (const Checkpoint::Entry& entry : outline.entries()) ExpectUsed(folder, entry.name);
    Load(folder, options);
  }

  // For ForwardBackward: the mean over a step's `targets` tokens, whose microbatches name them
  // "targets", and the mean of the microbatches' balancing losses.
  nn::LossFunction Loss(int64_t targets, int64_t microbatches) const {
    const double weight =
        config_.Number("router_aux_loss_coef", 0.001) / static_cast<double>(microbatches);
    return [=, top_k = config_.mixture().top_k](const nn::Values& outputs,
                                                const nn::Values& batch) {
      const DTensor loss = CrossEntropy(outputs[0], batch["targets"],
                                        {.result = CrossEntropyOptions::Result::kSum}) /
                           targets;
      std::vector<DTensor> routers;
      routers.reserve(outputs.named.size());
      for (const auto& [name, logits] : outputs.named) routers.push_back(logits);
      return routers.empty()
                 ? loss
                 : loss + nn::BalancingLoss(routers, top_k, batch.Find("padding_mask")) * weight;
    };
  }

 private:
  // Some folders have a copy of a tied head, or the rotary frequencies.
  void ExpectUsed(const std::string& folder, const std::string& name) {
    if (name.ends_with(".inv_freq")) return;
    if (name != "lm_head.weight" || !config_.Flag("tie_word_embeddings", false)) {
      if (std::ranges::count(Parameters(), name, &nn::NamedParameter::name) > 0) return;
      throw std::runtime_error(folder + " has " + name +
                               ", which its config.json has no place for");
    }
    if (world().rank() != 0) return;
    const Checkpoint files = OrThrow(Checkpoint::Open(folder));
    const Tensor head = OrThrow(files.Read(name)),
                 table = OrThrow(files.Read("model.embed_tokens.weight"));
    if (!std::equal(head.bytes(), head.bytes() + head.num_bytes(), table.bytes(),
                    table.bytes() + table.num_bytes()))
      throw std::runtime_error(folder + " has a head of its own; turn off tie_word_embeddings");
  }

  const Config config_;
};

}  // namespace causal_lm
