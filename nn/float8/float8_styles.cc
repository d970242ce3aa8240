#include "dtensor/nn/float8/float8_styles.h"

#include "dtensor/base/text.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/float8/internal/scaled_linear.h"
#include "dtensor/nn/internal/style_parts.h"

namespace dtensor::nn {
namespace {

const Float8Linear& AsFloat8Linear(const Module& module, std::string_view style) {
  const auto* layer = dynamic_cast<const Float8Linear*>(&module);
  if (layer == nullptr)
    ThrowInvalid(style, " is for a Float8Linear, and this is a ", module.type_name());
  return *layer;
}

void ExpectGatherable(bool has_one_cast, std::string_view style, std::string_view what) {
  if (has_one_cast) return;
  ThrowInvalid(
      style, " can't move the ", what,
      " as float8, which needs one scale and one dtype in both its matmuls; use the plain style");
}

// A Partial is reduced in high precision, straight to where it is wanted.
DTensor CastAndMoved(const DTensor& x, const Float8Config& config, const TensorAxis& axis,
                     const std::optional<Placement>& desired) {
  const Placement wanted = desired.value_or(Replicate{});
  DTensor cast = x.has_scale()
                     ? x
                     : ToFloat8(desired && x.layout().reduction() ? axis.Move(x, wanted) : x,
                                {.dtype = config.output.first_dtype,
                                 .power_of_two_scales = config.power_of_two_scales});
  if (!desired) return cast;
  const Layout layout = axis.LayoutFor(cast, wanted);
  return layout == cast.layout() ? cast : ops::Arriving(cast, layout);
}

StyleEffects EffectsOfFloat8Cut(std::string_view style, const Float8Config& config,
                                const LayerCut& cut, const TensorAxis& axis,
                                bool use_local_output) {
  ExpectGatherable(HasOneInputCast(config), style, "input");
  ExpectGatherable(HasOneGradientCast(config), style, "gradient");
  return {.placements = cut.placements,
          .on_inputs =
              [=](Values& inputs) {
                const OperationScope scope(style);
                inputs.positional[0] =
                    CastAndMoved(axis.Wrap(inputs[0], cut.given_input, cut.in_features), config,
                                 axis, cut.input);
              },
          .on_outputs =
              [=](Values& outputs) {
                const OperationScope scope(style);
                const DTensor moved = axis.Move(outputs[0], cut.output);
                TakeGradientBeforeItMoves(moved);
                outputs.positional[0] = use_local_output ? axis.Unwrap(moved) : moved;
              }};
}

Float8Config SharedConfig(Module& module, std::string_view style) {
  const Float8Linear* first = nullptr;
  for (const auto& [name, inner] : module.Modules()) {
    const auto* layer = dynamic_cast<const Float8Linear*>(inner);
    if (first == nullptr) first = layer;
    if (layer == nullptr || layer->config() == first->config()) continue;
    ThrowInvalid(style, ": ", Quoted(first->name()), " and ", Quoted(layer->name()),
                 " have different configs; name one in config_from");
  }
  if (first == nullptr)
    ThrowInvalid(style, " finds no Float8Linear in this ", module.type_name(),
                 "; call ConvertToFloat8 first");
  return first->config();
}

}  // namespace

StyleEffects Float8ColwiseParallel::operator()(Module& module, const TensorAxis& axis) const {
  constexpr std::string_view kName = "Float8ColwiseParallel";
  const Float8Linear& layer = AsFloat8Linear(module, kName);
  return EffectsOfFloat8Cut(kName, layer.config(), LayerCut::Colwise(layer, axis, {input, output}),
                            axis, use_local_output);
}

StyleEffects Float8RowwiseParallel::operator()(Module& module, const TensorAxis& axis) const {
  constexpr std::string_view kName = "Float8RowwiseParallel";
  const Float8Linear& layer = AsFloat8Linear(module, kName);
  return EffectsOfFloat8Cut(kName, layer.config(), LayerCut::Rowwise(layer, axis, {input, output}),
                            axis, use_local_output);
}

StyleEffects Float8PrepareInput::operator()(Module& module, const TensorAxis& axis) const {
  static constexpr std::string_view kName = "Float8PrepareInput";
  const Float8Config config =
      config_from.empty() ? SharedConfig(module, kName)
                          : AsFloat8Linear(module.FindModule(config_from), "config_from").config();
  for (const DType asked : {dtype, config.output.first_dtype}) {
    if (asked != DType::kE4M3) ThrowInvalid(kName, " casts only to e4m3, not ", ToString(asked));
  }
  ExpectGatherable(HasOneInputCast(config), kName, "input");
  return {.on_inputs = [config, axis, style = *this](Values& inputs) {
    const OperationScope scope(kName);
    PrepareEach(inputs, axis, style.positional, style.named,
                [&](const DTensor& x, const Preparation& preparation) {
                  const DTensor moved = CastAndMoved(x, config, axis, preparation.desired);
                  return style.use_local_output ? axis.Unwrap(moved) : moved;
                });
  }};
}

}  // namespace dtensor::nn
