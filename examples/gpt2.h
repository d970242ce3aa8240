// GPT-2 with a cache of keys and values, and its tensor-parallel plan.

#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dtensor/dtensor.h"

namespace gpt2 {

using namespace dtensor;

inline constexpr int64_t kHeadDim = 64;
inline constexpr WeightOrder kInOut = WeightOrder::kInOut;

class Block : public nn::Module {
 public:
  Block(World& world, int64_t width)
      : Module(world),
        width_(width),
        attention_norm_(Add<nn::LayerNorm>("ln_1", width)),
        fused_(Add<nn::Linear>(
            "attn.c_attn", width, 3 * width,
            nn::LinearOptions{
                .order = kInOut, .out_unit = kHeadDim, .out_sections = {width, width, width}})),
        output_(Add<nn::Linear>("attn.c_proj", width, width,
                                nn::LinearOptions{.order = kInOut, .in_unit = kHeadDim})),
        mlp_norm_(Add<nn::LayerNorm>("ln_2", width)),
        up_(Add<nn::Linear>("mlp.c_fc", width, 4 * width, nn::LinearOptions{.order = kInOut})),
        down_(Add<nn::Linear>("mlp.c_proj", 4 * width, width, nn::LinearOptions{.order = kInOut})) {
  }

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    const std::vector<DTensor> parts =
        Split(fused_(attention_norm_(inputs[0])), -1, {width_, width_, width_});
    const DTensor queries = nn::SplitHeads(parts[0], kHeadDim);
    keys_ = Appended(keys_, parts[1]);
    values_ = Appended(values_, parts[2]);
    const DTensor x = inputs[0] + output_(nn::JoinHeads(Attention(queries, *keys_, *values_)));
    return x + down_(GeluTanh(up_(mlp_norm_(x))));
  }

  static DTensor Appended(const std::optional<DTensor>& cache, const DTensor& x) {
    const DTensor heads = nn::SplitHeads(x, kHeadDim);
    return cache ? Concat({*cache, heads}, -2) : heads;
  }

  const int64_t width_;
  nn::Member<nn::LayerNorm> attention_norm_;
  nn::Member<nn::Linear> fused_;
  nn::Member<nn::Linear> output_;
  nn::Member<nn::LayerNorm> mlp_norm_;
  nn::Member<nn::Linear> up_;
  nn::Member<nn::Linear> down_;
  std::optional<DTensor> keys_;
  std::optional<DTensor> values_;
};

// Takes the tokens that follow those it has seen, and gives their logits.
class Model : public nn::Module {
 public:
  Model(World& world, const Checkpoint& checkpoint) : Module(world) {
    std::map<std::string, Shape> shapes;
    for (const Checkpoint::Entry& entry : checkpoint.entries()) shapes[entry.name] = entry.shape;
    if (shapes["wte.weight"].size() != 2 || shapes["wpe.weight"].size() != 2) {
      throw std::runtime_error("this isn't GPT-2: it lacks wte.weight or wpe.weight");
    }
    const int64_t vocabulary = shapes["wte.weight"][0], width = shapes["wte.weight"][1];
    tokens_ = Add<nn::Embedding>("wte", vocabulary, width);
    positions_ = AddParameter("wpe.weight", shapes["wpe.weight"], nn::Normal(0.01));
    for (int i = 0; shapes.contains("h." + std::to_string(i) + ".ln_1.weight"); ++i) {
      blocks_.push_back(Add<Block>("h." + std::to_string(i), width));
    }
    norm_ = Add<nn::LayerNorm>("ln_f", width);
    head_ = Add<nn::Linear>("lm_head", width, vocabulary, nn::LinearOptions{.bias = false});
    Tie("lm_head.weight", tokens_->weight());
  }

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    const int64_t first = std::exchange(seen_, seen_ + inputs[0].shape()[0]);
    DTensor x = tokens_(inputs[0]) + Slice(positions_->Use(), 0, first, seen_);
    for (const nn::Member<Block>& block : blocks_) x = block(x);
    return head_(norm_(x));
  }

  nn::Member<nn::Embedding> tokens_;
  nn::Member<nn::Parameter> positions_;
  std::vector<nn::Member<Block>> blocks_;
  nn::Member<nn::LayerNorm> norm_;
  nn::Member<nn::Linear> head_;
  int64_t seen_ = 0;
};

inline nn::ParallelPlan Plan() {
  return {{"wte", nn::RowwiseParallel()},
          {"h.*.attn.c_attn", nn::ColwiseParallel()},
          {"h.*.mlp.c_fc", nn::ColwiseParallel()},
          {"h.*.*.c_proj", nn::RowwiseParallel()},
          {"lm_head", nn::ColwiseParallel()}};
}

inline DTensor LikeliestNext(const DTensor& logits) {
  return ArgMax(Slice(logits, 0, -1, logits.shape()[0]), -1);
}

}  // namespace gpt2
