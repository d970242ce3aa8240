#include "dtensor/nn/styles.h"

#include <algorithm>

#include "dtensor/base/text.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/style_parts.h"

namespace dtensor::nn {
namespace {

// A unit is left out where it changes nothing, so that layouts read as usual.
Shard CutOfFeatures(int64_t features, int64_t unit, const std::vector<int64_t>& sections,
                    const TensorAxis& axis) {
  Shard shard{.dim = -1, .sections = sections};
  const auto is_even = [&](int64_t length) { return length % (unit * axis.size()) == 0; };
  if (unit > 1 && !(is_even(features) && std::ranges::all_of(sections, is_even)))
    shard.unit = {unit};
  return shard;
}

Shard AtDim(Shard shard, int dim) {
  shard.dim = dim;
  return shard;
}

Placement OrAsCut(const Placement& placement, const Shard& cut) {
  return placement == Placement(Shard{-1}) ? cut : placement;
}

StyleEffects EffectsOfCut(std::string_view style, const LayerCut& cut, const TensorAxis& axis,
                          bool use_local_output) {
  return {.placements = cut.placements,
          .on_inputs =
              [=](Values& inputs) {
                const OperationScope scope(style);
                inputs.positional[0] =
                    axis.Move(axis.Wrap(inputs[0], cut.given_input, cut.in_features), cut.input);
              },
          .on_outputs =
              [=](Values& outputs) {
                const OperationScope scope(style);
                const DTensor moved = axis.Move(outputs[0], cut.output);
                outputs.positional[0] = use_local_output ? axis.Unwrap(moved) : moved;
              }};
}

Embedding& AsEmbedding(Module& module, std::string_view style) {
  if (auto* embedding = dynamic_cast<Embedding*>(&module)) return *embedding;
  ThrowInvalid(style, " is for a Linear or an Embedding, and this is a ", module.type_name());
}

template <typename PrepareStyle>
Module::Hook Preparing(std::string_view name, const PrepareStyle& style, const TensorAxis& axis) {
  return [=](Values& values) {
    const OperationScope scope(name);
    PrepareEach(values, axis, style.positional, style.named,
                [&](const DTensor& x, const Preparation& preparation) {
                  const DTensor moved =
                      preparation.desired ? axis.Move(x, *preparation.desired) : x;
                  return style.use_local_output ? axis.Unwrap(moved) : moved;
                });
  };
}

}  // namespace

LayerCut LayerCut::Colwise(const Linear& linear, const TensorAxis& axis,
                           const ColwiseParallel& style) {
  const LinearOptions& options = linear.options();
  const Shard features =
      CutOfFeatures(linear.out_features(), options.out_unit, options.out_sections, axis);
  LayerCut cut{.placements = {{&linear.weight(),
                               AtDim(features, options.order == WeightOrder::kOutIn ? 0 : 1)}},
               .given_input = style.input,
               .input = Replicate{},
               .output = OrAsCut(style.output, features)};
  if (linear.bias() != nullptr) cut.placements.emplace_back(linear.bias(), AtDim(features, 0));
  return cut;
}

LayerCut LayerCut::Rowwise(const Linear& linear, const TensorAxis& axis,
                           const RowwiseParallel& style) {
  const Shard features = CutOfFeatures(linear.in_features(), linear.options().in_unit, {}, axis);
  return {.placements = {{&linear.weight(),
                          AtDim(features, linear.options().order == WeightOrder::kOutIn ? 1 : 0)}},
          .given_input = OrAsCut(style.input.value_or(Shard{-1}), features),
          .input = features,
          .output = style.output,
          .in_features = linear.in_features()};
}

void PrepareEach(Values& values, const TensorAxis& axis, const std::vector<Preparation>& positional,
                 const std::map<std::string, Preparation>& named,
                 absl::FunctionRef<DTensor(const DTensor&, const Preparation&)> prepare) {
  if (!positional.empty() && positional.size() != values.positional.size()) {
    ops::Fail("the style has ",
              Counted(std::ssize(positional), "positional entry", "positional entries"),
              ", and the call has ", Counted(std::ssize(values.positional), "tensor"));
  }
  const auto prepared = [&](const DTensor& x, const Preparation& preparation) {
    if (!preparation.given && !preparation.desired) return x;
    if (x.is_local() && !preparation.given)
      ops::Fail("a tensor is local; say how it is laid out, with `given`");
    return prepare(preparation.given ? axis.Wrap(x, *preparation.given) : x, preparation);
  };
  for (size_t i = 0; i < positional.size(); ++i)
    values.positional[i] = prepared(values.positional[i], positional[i]);
  for (const auto& [name, preparation] : named)
    values.named.insert_or_assign(name, prepared(values[name], preparation));
}

StyleEffects ColwiseParallel::operator()(Module& module, const TensorAxis& axis) const {
  constexpr std::string_view kName = "ColwiseParallel";
  if (const auto* linear = dynamic_cast<Linear*>(&module)) {
    return EffectsOfCut(kName, LayerCut::Colwise(*linear, axis, *this), axis, use_local_output);
  }
  const LayerCut cut{
      {{&AsEmbedding(module, kName).weight(), Shard{1}}}, input, Replicate{}, output};
  return EffectsOfCut(kName, cut, axis, use_local_output);
}

StyleEffects RowwiseParallel::operator()(Module& module, const TensorAxis& axis) const {
  constexpr std::string_view kName = "RowwiseParallel";
  if (const auto* linear = dynamic_cast<Linear*>(&module)) {
    return EffectsOfCut(kName, LayerCut::Rowwise(*linear, axis, *this), axis, use_local_output);
  }
  const LayerCut cut{{{&AsEmbedding(module, kName).weight(), Shard{0}}},
                     input.value_or(Replicate{}),
                     Replicate{},
                     output};
  return EffectsOfCut(kName, cut, axis, use_local_output);
}

StyleEffects SequenceParallel::operator()(Module& /*module*/, const TensorAxis& axis) const {
  return {.on_inputs =
              [axis, dim = dim](Values& inputs) {
                const OperationScope scope("SequenceParallel");
                inputs.positional[0] = axis.Move(axis.Wrap(inputs[0], Shard{dim}), Shard{dim});
              },
          .on_outputs =
              use_local_output
                  ? [axis](Values& outputs) { outputs.positional[0] = axis.Unwrap(outputs[0]); }
                  : Module::Hook()};
}

StyleEffects PrepareInput::operator()(Module& /*module*/, const TensorAxis& axis) const {
  return {.on_inputs = Preparing("PrepareInput", *this, axis)};
}

StyleEffects PrepareOutput::operator()(Module& /*module*/, const TensorAxis& axis) const {
  return {.on_outputs = Preparing("PrepareOutput", *this, axis)};
}

}  // namespace dtensor::nn
