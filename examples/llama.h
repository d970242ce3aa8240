// A Llama-style model, written as if for one device, and the plan that spreads it over a mesh. Its
// parameters have the names of transformers' LlamaForCausalLM.

#pragma once

#include <string>
#include <vector>

#include "dtensor/dtensor.h"

namespace llama {

using namespace dtensor;

struct Config {
  int64_t vocabulary = 256;
  int64_t width = 128;
  int64_t hidden_width = 384;
  int layers = 2;
  nn::SelfAttentionOptions attention = {.heads = 8, .key_heads = 4};
};

class Block : public nn::Module {
 public:
  Block(World& world, const Config& config)
      : Module(world),
        attention_norm_(Add<nn::RmsNorm>("input_layernorm", config.width)),
        attention_(Add<nn::SelfAttention>("self_attn", config.width, config.attention)),
        mlp_norm_(Add<nn::RmsNorm>("post_attention_layernorm", config.width)),
        mlp_(Add<nn::Mlp>("mlp", config.width, config.hidden_width)) {}

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    const DTensor x = inputs[0] + attention_(attention_norm_(inputs[0]));
    return x + mlp_(mlp_norm_(x));
  }

  nn::Member<nn::RmsNorm> attention_norm_;
  nn::Member<nn::SelfAttention> attention_;
  nn::Member<nn::RmsNorm> mlp_norm_;
  nn::Member<nn::Mlp> mlp_;
};

// From tokens [batch, position] to logits [batch, position, vocabulary].
class Model : public nn::Module {
 public:
  Model(World& world, const Config& config)
      : Module(world),
        embedding_(Add<nn::Embedding>("model.embed_tokens", config.vocabulary, config.width)) {
    for (int i = 0; i < config.layers; ++i)
      blocks_.push_back(Add<Block>("model.layers." + std::to_string(i), config));
    norm_ = Add<nn::RmsNorm>("model.norm", config.width);
    head_ = Add<nn::Linear>("lm_head", config.width, config.vocabulary,
                            nn::LinearOptions{.bias = false});
  }

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    DTensor x = embedding_(inputs[0]);
    for (const nn::Member<Block>& block : blocks_) x = block(x);
    return head_(norm_(x));
  }

  nn::Member<nn::Embedding> embedding_;
  std::vector<nn::Member<Block>> blocks_;
  nn::Member<nn::RmsNorm> norm_;
  nn::Member<nn::Linear> head_;
};

struct Parallelism {
  // Each rank holds only its positions between attention and the MLP.
  bool is_sequence_parallel = false;
  // The blocks' layers are Float8Linear.
  bool is_float8 = false;

  Placement between_layers() const {
    return is_sequence_parallel ? Placement(Shard{1}) : Replicate{};
  }
};

template <typename Colwise, typename Rowwise, typename Prepare>
nn::ParallelPlan BlockPlanWith(const Parallelism& options) {
  const Rowwise rowwise{.output = options.between_layers()};
  const Prepare gather_once{.positional = {{.desired = Replicate{}}}};
  nn::ParallelPlan plan = {{"**.self_attn", gather_once}, {"**.[qkv]_proj", Colwise()},
                           {"**.o_proj", rowwise},        {"**.mlp", gather_once},
                           {"**.gate_proj", Colwise()},   {"**.up_proj", Colwise()},
                           {"**.down_proj", rowwise}};
  if (options.is_sequence_parallel) plan.emplace_back("**.*norm", nn::SequenceParallel());
  return plan;
}

inline nn::ParallelPlan BlockPlan(const Parallelism& options) {
  using namespace nn;
  return options.is_float8
             ? BlockPlanWith<Float8ColwiseParallel, Float8RowwiseParallel, Float8PrepareInput>(
                   options)
             : BlockPlanWith<ColwiseParallel, RowwiseParallel, PrepareInput>(options);
}

inline nn::ParallelPlan ModelPlan(const Parallelism& options) {
  nn::ParallelPlan plan = BlockPlan(options);
  plan.emplace_back("model.embed_tokens", nn::RowwiseParallel{.output = options.between_layers()});
  plan.emplace_back("lm_head", nn::ColwiseParallel());
  return plan;
}

}  // namespace llama
