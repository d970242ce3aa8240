#pragma once

#include <optional>
#include <vector>

#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/nn/module.h"

#pragma GCC visibility push(default)

// Parameters are named and initialised as in PyTorch, and in transformers' Llama.
namespace dtensor::nn {

struct LinearOptions {
  bool bias = true;
  // GPT-2 stores its weights as [in, out].
  WeightOrder order = WeightOrder::kOutIn;
  // Styles cut the features only between runs of this many, such as heads.
  int64_t in_unit = 1;
  int64_t out_unit = 1;
  // The sizes of fused outputs, such as Q, K and V. Each rank gets a part of each.
  std::vector<int64_t> out_sections = {};
  // For the weight.
  Initializer initializer = nullptr;
};

// Multiplies the last dim of its input by "weight", and adds "bias".
class Linear : public Module {
 public:
  Linear(World& world, int64_t in_features, int64_t out_features,
         const LinearOptions& options = {});

  int64_t in_features() const { return in_features_; }
  int64_t out_features() const { return out_features_; }
  const LinearOptions& options() const { return options_; }
  Parameter& weight() const { return *weight_; }
  // Null if it has none.
  Parameter* bias() const { return bias_ ? &*bias_ : nullptr; }

 protected:
  struct SharingParameters {};
  Linear(SharingParameters, const Linear& other);

  Values Forward(const Values& inputs) override;

 private:
  const int64_t in_features_;
  const int64_t out_features_;
  const LinearOptions options_;
  Member<Parameter> weight_;
  Member<Parameter> bias_;
};

// From integer ids to their rows of "weight".
class Embedding : public Module {
 public:
  Embedding(World& world, int64_t vocabulary, int64_t width, Initializer initializer = Normal(1));

  Parameter& weight() const { return *weight_; }
  // Looking this id up gives its row no gradient. A negative one counts from the end.
  void SetPaddingId(int64_t id) { padding_id_ = id < 0 ? id + weight_->shape()[0] : id; }

 protected:
  Values Forward(const Values& inputs) override;

 private:
  Member<Parameter> weight_;
  std::optional<int64_t> padding_id_;
};

// These two normalise the last dim, and multiply it by "weight".
class LayerNorm : public Module {
 public:
  LayerNorm(World& world, int64_t width, double epsilon = 1e-5, bool bias = true);

 protected:
  Values Forward(const Values& inputs) override;

 private:
  const double epsilon_;
  Member<Parameter> weight_;
  Member<Parameter> bias_;
};

class RmsNorm : public Module {
 public:
  RmsNorm(World& world, int64_t width, double epsilon = 1e-6);

 protected:
  Values Forward(const Values& inputs) override;

 private:
  const double epsilon_;
  Member<Parameter> weight_;
};

// The identity, unless it is training.
class Dropout : public Module {
 public:
  Dropout(World& world, double probability) : Module(world), probability_(probability) {}

 protected:
  Values Forward(const Values& inputs) override;

 private:
  const double probability_;
};

struct SelfAttentionOptions {
  int64_t heads;
  // By default as many as `heads`, which is a multiple of it.
  int64_t key_heads = 0;
  // By default the width over `heads`.
  int64_t head_dim = 0;
  bool bias = false;
  std::optional<RotaryOptions> rotary = RotaryOptions();
  AttentionOptions attention = {};
  Initializer initializer = nullptr;
  // If set, the RmsNorms q_norm and k_norm take each head, as in Qwen 3.
  std::optional<double> head_norm_epsilon = std::nullopt;
};

// Of [..., position, width], with the Linear layers q_proj, k_proj, v_proj and o_proj. Styles keep
// each key head with its query heads. The named inputs "positions", "padding_mask" and
// "sequence_lengths", if given, go to Rotary and Attention.
class SelfAttention : public Module {
 public:
  SelfAttention(World& world, int64_t width, const SelfAttentionOptions& options);

 protected:
  Values Forward(const Values& inputs) override;

 private:
  SelfAttentionOptions options_;
  Member<Linear> queries_;
  Member<Linear> keys_;
  Member<Linear> values_;
  Member<Linear> output_;
  Member<RmsNorm> query_norm_;
  Member<RmsNorm> key_norm_;
};

struct MlpOptions {
  bool gated = true;
  // By default Silu.
  std::function<DTensor(const DTensor&)> activation = nullptr;
  bool bias = false;
  Initializer initializer = nullptr;
};

// down_proj(activation(gate_proj(x)) * up_proj(x)), or with no gate
// down_proj(activation(up_proj(x))).
class Mlp : public Module {
 public:
  Mlp(World& world, int64_t width, int64_t hidden_width, const MlpOptions& options = {});

 protected:
  Values Forward(const Values& inputs) override;

 private:
  const std::function<DTensor(const DTensor&)> activation_;
  Member<Linear> gate_;
  Member<Linear> up_;
  Member<Linear> down_;
};

// From [..., position, heads * head_dim] to [..., head, position, head_dim], and back.
DTensor SplitHeads(const DTensor& x, int64_t head_dim);
DTensor JoinHeads(const DTensor& x);

}  // namespace dtensor::nn

#pragma GCC visibility pop
