#include "dtensor/nn/float8/float8_linear.h"

#include <map>

#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/experts.h"
#include "dtensor/nn/float8/internal/scaled_experts.h"
#include "dtensor/nn/float8/internal/scaled_linear.h"
#include "dtensor/tensor/internal/math/float8.h"

namespace dtensor::nn {
namespace {

Float8Config Checked(const Float8Config& config) {
  for (const Float8MatMulConfig& matmul :
       {config.output, config.input_gradient, config.weight_gradient}) {
    for (const DType dtype : {matmul.first_dtype, matmul.second_dtype}) {
      if (dtype != DType::kE4M3 && dtype != DType::kE5M2)
        ThrowInvalid("Float8Linear: float8 is e4m3 or e5m2, not ", ToString(dtype));
    }
    if (matmul.scaling == Float8Scaling::kBlock)
      ThrowInvalid("Float8Linear: a matmul has tensor or row scales, not block scales");
  }
  if (config.gather_weight_as_float8 && !HasOneWeightCast(config)) {
    ThrowInvalid(
        "Float8Linear: to be gathered as float8, the weight needs one scale and one dtype "
        "in both its matmuls");
  }
  return config;
}

}  // namespace

Float8Config Float8Config::RowScaled() {
  const Float8MatMulConfig by_row{.scaling = Float8Scaling::kRow};
  return {by_row, by_row, by_row, /*power_of_two_scales=*/true};
}

Float8Linear::Float8Linear(World& world, int64_t in_features, int64_t out_features,
                           const LinearOptions& options, const Float8Config& config)
    : Linear(world, in_features, out_features, options), config_(Checked(config)) {}

Float8Linear::Float8Linear(const Linear& linear, const Float8Config& config)
    : Linear(SharingParameters(), linear), config_(Checked(config)) {}

bool Float8Linear::casts_stored_weight() const {
  return HasOneWeightCast(config_) && (config_.gather_weight_as_float8 || !weight().is_gathered());
}

DTensor Float8Linear::TakeWeightScale() {
  std::optional<KnownScale> known = std::exchange(known_scale_, std::nullopt);

  const DTensor& stored = weight().OnStage();
  const Storage& storage = stored.local().storage();
  // Other ranks may not see the change, so this one can't go and find a new scale with them.
  if (known && (known->storage.block() != storage.block() || known->version != storage.version())) {
    throw Error(FailTogether(
        world(), stored.layout().ranks(),
        InOperation(Invalid(
            "the weight has changed since PrecomputeFloat8Scales; call that after the change"))));
  }
  return known ? known->scale
               : ops::DynamicScale(stored, {}, config_.output.second_dtype,
                                   config_.power_of_two_scales);
}

Parameter::SharedStandIn Float8Linear::MakeWeightCast() {
  return std::make_shared<const Parameter::StandIn>([this](const DTensor& stored) {
    return ops::Quantized(stored, TakeWeightScale(), {}, config_.output.second_dtype);
  });
}

DTensor Float8Linear::UseWeight() {
  if (!HasOneWeightCast(config_)) return weight().Use();
  if (casts_stored_weight()) {
    DTensor used = weight().UseAs(cast_weight_);
    // The cast may have been made before this scale was found.
    known_scale_.reset();
    return used;
  }
  const DTensor scale = TakeWeightScale();
  const DTensor gathered = weight().Use();
  DTensor cast = ops::Quantized(gathered, scale, {}, config_.output.second_dtype);
  autograd::Access::ShardsOf(cast) = autograd::Access::ShardsOf(gathered);
  return cast;
}

Values Float8Linear::Forward(const Values& inputs) {
  const OperationScope scope("Float8Linear");
  const DTensor used = UseWeight();
  return ScaledLinear(inputs[0], used,
                      bias() != nullptr ? std::optional(bias()->Use()) : std::nullopt,
                      options().order, config_);
}

// Layers whose weights' scales are found together.
struct Float8Weights {
  void FindScales(World& world) const;
  void ForgetScales() const {
    for (Float8Linear* layer : all) layer->known_scale_.reset();
  }

  std::vector<Float8Linear*> all;
};

void Float8Weights::FindScales(World& world) const {
  const OperationScope scope("PrecomputeFloat8Scales");
  std::map<std::vector<int>, std::vector<Float8Linear*>> by_ranks;
  for (Float8Linear* layer : all) {
    if (!HasOneWeightCast(layer->config_)) continue;
    const Layout& layout = layer->weight().OnStage().layout();
    if (layout.mesh().Contains(world.rank())) by_ranks[layout.ranks()].push_back(layer);
  }
  for (const auto& [ranks, layers] : by_ranks) {
    const Tensor amaxes = Tensor::Empty({std::ssize(layers)}, DType::kF32, world.allocator());
    const auto amax_of = [&](int64_t i) { return amaxes.Slice(0, i, i + 1).View({}); };
    for (int64_t i = 0; i < std::ssize(layers); ++i)
      amax_of(i).CopyFrom(ops::LocalAmax(layers[i]->weight().OnStage(), {}));
    OrThrow(AllReduceInPlace(world, ranks, amaxes, Reduction::kMax));
    for (int64_t i = 0; i < std::ssize(layers); ++i) {
      const DTensor& weight = layers[i]->weight().OnStage();
      const Float8Config& config = layers[i]->config_;
      const Tensor scale =
          math::ScaleOfAmax(amax_of(i), config.output.second_dtype, config.power_of_two_scales);
      const Storage& storage = weight.local().storage();
      layers[i]->known_scale_ = {
          autograd::Access::Make(world, ScaleLayout(world, weight.bound_layout(), {}), scale),
          storage, storage.version()};
    }
  }
}

int ConvertToFloat8(Module& module, const Float8Config& config,
                    const std::function<bool(const std::string&, const Linear&)>& filter) {
  Checked(config);
  if (dynamic_cast<Linear*>(&module) != nullptr) {
    ThrowInvalid(
        "ConvertToFloat8 replaces the layers inside a module; for this one, construct "
        "Float8Linear(linear, config)");
  }
  std::vector<std::string> names;
  for (const auto& [name, inner] : module.Modules()) {
    if (typeid(*inner) == typeid(Linear) && (!filter || filter(name, static_cast<Linear&>(*inner))))
      names.push_back(name);
  }
  int experts = 0;
  for (const auto& [name, inner] : module.Modules()) {
    auto* layer = dynamic_cast<Experts*>(inner);
    if (layer == nullptr || !config.converts_experts) continue;
    layer->SetMultiply(
        [config](const ExpertProducts& products) { MultiplyScaled(products, config); });
    ++experts;
  }
  Float8Weights weights;
  for (const std::string& name : names) {
    auto layer =
        std::make_shared<Float8Linear>(static_cast<Linear&>(module.FindModule(name)), config);
    weights.all.push_back(layer.get());
    module.Replace(name, std::move(layer));
  }
  module.AddInputHook([weights, &world = module.world()](Values&) { weights.FindScales(world); });
  module.AddCleanup([weights] { weights.ForgetScales(); });
  return static_cast<int>(names.size()) + experts;
}

void PrecomputeFloat8Scales(Module& module) {
  Float8Weights weights;
  for (const auto& [name, inner] : module.Modules()) {
    if (auto* layer = dynamic_cast<Float8Linear*>(inner)) weights.all.push_back(layer);
  }
  weights.FindScales(module.world());
}

}  // namespace dtensor::nn
