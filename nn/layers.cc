#include "dtensor/nn/layers.h"

#include <cmath>

#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor::nn {
namespace {

std::optional<DTensor> UseIfPresent(const Member<Parameter>& parameter) {
  return parameter ? std::optional(parameter->Use()) : std::nullopt;
}

}  // namespace

Linear::Linear(World& world, int64_t in_features, int64_t out_features,
               const LinearOptions& options)
    : Module(world), in_features_(in_features), out_features_(out_features), options_(options) {
  if (options.in_unit < 1 || options.out_unit < 1) ThrowInvalid("Linear: a unit is less than 1");
  const Initializer usual = Uniform(1 / std::sqrt(std::max<double>(in_features, 1)));
  const Shape shape = options.order == WeightOrder::kOutIn ? Shape{out_features, in_features}
                                                           : Shape{in_features, out_features};
  weight_ = AddParameter("weight", shape, options.initializer ? options.initializer : usual);
  if (options.bias) bias_ = AddParameter("bias", {out_features}, usual);
}

Linear::Linear(SharingParameters, const Linear& other)
    : Module(other.world()),
      in_features_(other.in_features_),
      out_features_(other.out_features_),
      options_(other.options_),
      weight_(AddParameter("weight", other.weight())) {
  if (other.bias_) bias_ = AddParameter("bias", *other.bias_);
}

Values Linear::Forward(const Values& inputs) {
  const DTensor weight = weight_->Use();
  return dtensor::Linear(inputs[0], weight, UseIfPresent(bias_), options_.order);
}

Embedding::Embedding(World& world, int64_t vocabulary, int64_t width, Initializer initializer)
    : Module(world), weight_(AddParameter("weight", {vocabulary, width}, std::move(initializer))) {}

Values Embedding::Forward(const Values& inputs) {
  const DTensor rows = dtensor::Embedding(inputs[0], weight_->Use());
  if (!padding_id_ || !rows.requires_grad()) return rows;
  Shape shape = inputs[0].shape();
  shape.push_back(1);
  return Where(Reshape(Equal(inputs[0], *padding_id_), shape), rows.Detach(), rows);
}

LayerNorm::LayerNorm(World& world, int64_t width, double epsilon, bool bias)
    : Module(world), epsilon_(epsilon), weight_(AddParameter("weight", {width}, Constant(1))) {
  if (bias) bias_ = AddParameter("bias", {width}, Constant(0));
}

Values LayerNorm::Forward(const Values& inputs) {
  const DTensor weight = weight_->Use();
  return dtensor::LayerNorm(inputs[0], weight, UseIfPresent(bias_), epsilon_);
}

RmsNorm::RmsNorm(World& world, int64_t width, double epsilon)
    : Module(world), epsilon_(epsilon), weight_(AddParameter("weight", {width}, Constant(1))) {}

Values RmsNorm::Forward(const Values& inputs) {
  return dtensor::RmsNorm(inputs[0], weight_->Use(), epsilon_);
}

Values Dropout::Forward(const Values& inputs) {
  return is_training() ? dtensor::Dropout(inputs[0], probability_) : inputs[0];
}

SelfAttention::SelfAttention(World& world, int64_t width, const SelfAttentionOptions& options)
    : Module(world), options_(options) {
  const int64_t heads = options.heads,
                key_heads = options.key_heads != 0 ? options.key_heads : heads;
  if (heads < 1 || key_heads < 1 || heads % key_heads != 0) {
    ThrowInvalid("SelfAttention: ", heads, " query heads can't be shared evenly among ", key_heads,
                 " key heads");
  }
  if (options.head_dim == 0 && width % heads != 0) {
    ThrowInvalid("SelfAttention: ", heads, " heads don't divide a width of ", width,
                 "; give head_dim");
  }
  const int64_t head_dim = options_.head_dim =
      options.head_dim != 0 ? options.head_dim : width / heads;
  const int64_t group = heads / key_heads * head_dim;
  const auto in_units = [&](int64_t in_unit, int64_t out_unit) {
    return LinearOptions{.bias = options.bias,
                         .in_unit = in_unit,
                         .out_unit = out_unit,
                         .initializer = options.initializer};
  };
  queries_ = Add<Linear>("q_proj", width, heads * head_dim, in_units(1, group));
  keys_ = Add<Linear>("k_proj", width, key_heads * head_dim, in_units(1, head_dim));
  values_ = Add<Linear>("v_proj", width, key_heads * head_dim, in_units(1, head_dim));
  output_ = Add<Linear>("o_proj", heads * head_dim, width, in_units(group, 1));
  if (!options.head_norm_epsilon) return;
  query_norm_ = Add<RmsNorm>("q_norm", head_dim, *options.head_norm_epsilon);
  key_norm_ = Add<RmsNorm>("k_norm", head_dim, *options.head_norm_epsilon);
}

Values SelfAttention::Forward(const Values& inputs) {
  std::optional<RotaryOptions> rotary = options_.rotary;
  AttentionOptions attention = options_.attention;
  const auto take = [&](std::string_view name, std::optional<DTensor>& option) {
    if (std::optional<DTensor> given = inputs.Find(name)) option = std::move(given);
  };
  if (rotary) take("positions", rotary->positions);
  take("padding_mask", attention.padding_mask);
  take("sequence_lengths", attention.sequence_lengths);
  const auto heads_of = [&](const Member<Linear>& layer, const Member<RmsNorm>& norm) {
    DTensor x = SplitHeads(layer(inputs[0]), options_.head_dim);
    if (norm) x = norm(x);
    return rotary ? Rotary(x, *rotary) : x;
  };
  const DTensor queries = heads_of(queries_, query_norm_), keys = heads_of(keys_, key_norm_);
  const DTensor values = SplitHeads(values_(inputs[0]), options_.head_dim);
  // A local tensor has no heads on a rank that got none.
  const bool has_heads = queries.shape().end()[-3] > 0;
  return output_(
      JoinHeads(has_heads ? Attention(queries, keys, values, attention) : queries + keys + values));
}

Mlp::Mlp(World& world, int64_t width, int64_t hidden_width, const MlpOptions& options)
    : Module(world), activation_(options.activation) {
  const LinearOptions linear{.bias = options.bias, .initializer = options.initializer};
  if (options.gated) gate_ = Add<Linear>("gate_proj", width, hidden_width, linear);
  up_ = Add<Linear>("up_proj", width, hidden_width, linear);
  down_ = Add<Linear>("down_proj", hidden_width, width, linear);
}

Values Mlp::Forward(const Values& inputs) {
  if (!gate_) return down_(activation_ ? activation_(up_(inputs[0])) : Silu(up_(inputs[0])));
  const DTensor gate = gate_(inputs[0]);
  const DTensor up = up_(inputs[0]);
  return down_(activation_ ? activation_(gate) * up : GatedSilu(gate, up));
}

DTensor SplitHeads(const DTensor& x, int64_t head_dim) {
  const OperationScope scope("SplitHeads");
  ops::DimOf(x, -2);
  Shape shape = x.shape();
  if (head_dim < 1 || shape.back() % head_dim != 0)
    ops::Fail("heads of ", head_dim, " don't divide shape ", ShapeToString(shape));
  shape.back() /= head_dim;
  shape.push_back(head_dim);
  return Transpose(Reshape(x, shape), -3, -2);
}

DTensor JoinHeads(const DTensor& x) {
  const OperationScope scope("JoinHeads");
  const DTensor by_position = Transpose(x, -3, -2);
  Shape shape = by_position.shape();
  shape.pop_back();
  shape.back() *= x.shape().back();
  return Reshape(by_position, shape);
}

}  // namespace dtensor::nn
