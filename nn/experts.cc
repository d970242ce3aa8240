#include "dtensor/nn/experts.h"

#include <cmath>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/dtensor/ops/local.h"
#include "dtensor/nn/internal/expert_linear.h"
#include "dtensor/nn/internal/style_parts.h"
#include "dtensor/nn/internal/token_routes.h"

namespace dtensor::nn {
namespace {

Initializer OrUsual(const Initializer& initializer, int64_t in_features) {
  return initializer ? initializer : Uniform(1 / std::sqrt(std::max<double>(in_features, 1)));
}

// What each mesh axis does in a call, by the layouts of the tokens and the weights.
struct ExpertAxes {
  ExpertAxes(const DTensor& x, const DTensor& gate_up, const DTensor& down) {
    const MeshSpec *first = gate_up.layout().mesh_spec(), *second = down.layout().mesh_spec();
    const MeshSpec* given = x.layout().mesh_spec();
    if (first == nullptr || given == nullptr || given->mesh != first->mesh ||
        !first->mesh.Contains(x.world().rank())) {
      ops::Fail("the tokens are on ", x.layout().ToString(), " and the experts on ",
                gate_up.layout().ToString(), "; they need one mesh, with this rank in it");
    }
    MeshSpec expected = *first, of_tokens = *given;
    for (int axis = 0; axis < first->mesh.ndim(); ++axis) {
      const Shard *weight = std::get_if<Shard>(&first->placements[axis]),
                  *token = std::get_if<Shard>(&given->placements[axis]);
      const bool cuts_hidden = weight != nullptr && weight->dim != 0;
      if (cuts_hidden && *weight != Shard{.dim = 1, .sections = {down.shape()[2], down.shape()[2]}})
        expected.placements.clear();
      if (cuts_hidden && !expected.placements.empty()) expected.placements[axis] = Shard{2};
      const bool cuts_tokens = token != nullptr && token->dim != ops::DimOf(x, -1) &&
                               token->repeat.empty() && !cuts_hidden;
      if (!cuts_tokens) of_tokens.placements[axis] = Replicate{};
      // Where ranks have the same tokens and other weights, each finds an addend.
      results.push_back(weight != nullptr && !cuts_tokens ? Partial{} : of_tokens.placements[axis]);
      if (cuts_tokens && weight != nullptr) travel.push_back(first->mesh.names()[axis]);
      if (cuts_tokens && weight == nullptr) other_tokens.push_back(axis);
    }
    if (second == nullptr || *second != expected)
      ops::Fail("its weights are not cut alike, by expert or by hidden width; use ExpertParallel");
    tokens = OrThrow(Layout::Create(of_tokens));
    of_tokens.placements = results;
    result = OrThrow(Layout::Create(std::move(of_tokens)));
  }

  DTensor Local(const DTensor& x) const {
    const DTensor local = ToLocal(OrThrow(x.Redistribute(tokens.value())), results);
    const DimsView shape = local.shape();
    return Reshape(local, {NumElements(shape.first(shape.size() - 1)), shape.back()});
  }

  std::optional<Layout> tokens;
  std::optional<Layout> result;
  std::vector<Placement> results;
  // Along these the tokens go to other ranks' experts.
  std::vector<std::string> travel;
  // Along these, ranks have other tokens for the same experts.
  std::vector<int> other_tokens;
};

std::vector<int64_t> ExpertsOf(const DTensor& weight, int rank) {
  std::vector<int64_t> experts;
  for (const Range& run : ops::RunsOf(weight.bound_layout(), 0, rank)) {
    for (int64_t expert = run.begin; expert < run.end; ++expert) experts.push_back(expert);
  }
  return experts;
}

void CheckChoices(const DTensor& x, const DTensor& choices, const DTensor& weights, int64_t width) {
  ops::ExpectFloat(x);
  ops::ExpectFloat(weights);
  if (IsFloating(choices.dtype()))
    ops::Fail("experts are named by integers, not ", ToString(choices.dtype()));
  Shape shape = choices.shape();
  if (!shape.empty()) shape.back() = width;
  if (shape == x.shape() && !shape.empty() && weights.shape() == choices.shape()) return;
  ops::Fail("shapes ", ShapeToString(x.shape()), ", ", ShapeToString(choices.shape()), " and ",
            ShapeToString(weights.shape()), " aren't [..., ", width, "], [..., k] and [..., k]");
}

}  // namespace

Experts::Experts(World& world, int64_t count, int64_t width, int64_t hidden_width,
                 const Initializer& initializer)
    : Module(world),
      gate_up_(AddParameter("gate_up_proj", {count, 2 * hidden_width, width},
                            OrUsual(initializer, width))),
      down_(AddParameter("down_proj", {count, width, hidden_width},
                         OrUsual(initializer, hidden_width))),
      multiply_(MultiplyPlainly) {}

Values Experts::Forward(const Values& inputs) {
  const DTensor &x = inputs[0], gate_up = gate_up_->Use(), down = down_->Use();
  const OperationScope scope("Experts");
  const int64_t count = gate_up.shape()[0];
  CheckChoices(x, inputs[1], inputs[2], gate_up.shape()[2]);
  ops::ExpectSameDType(x, gate_up);
  ops::ExpectSameDType(x, down);
  const ExpertAxes axes(x, gate_up, down);
  const DTensor tokens = axes.Local(x), weights = axes.Local(inputs[2]);
  // The sizes of the all-to-all depend on them, so a GPU's host waits here.
  const std::vector<int64_t> choices = axes.Local(inputs[1]).local().ToVector<int64_t>();
  for (const int64_t expert : choices) {
    if (expert >= 0 && expert < count) continue;
    throw Error(
        FailTogether(world(), x.layout().ranks(),
                     InOperation(Invalid("there is no expert ", expert, " among ", count))));
  }
  const MeshGroup group(world(), x.layout().mesh(), axes.travel);
  const TokenRoutes routes(
      group, VectorOf(group.ranks(), [&](int rank) { return ExpertsOf(gate_up, rank); }), count,
      choices, weights.shape()[1]);

  const auto linear = [&](const DTensor& rows, const DTensor& weight) {
    return ExpertLinear(rows, weight, routes.counts(), axes.other_tokens, multiply_);
  };
  const int64_t hidden_width = down.local().size(2);
  const std::vector<DTensor> halves =
      Split(linear(routes.Dispatch(tokens), gate_up), 1, {hidden_width, hidden_width});
  const DTensor slots = routes.Return(linear(GatedSilu(halves[0], halves[1]), down));

  const Shape& shape = weights.shape();
  const DTensor sums = Sum(Reshape(slots, {shape[0], shape[1], tokens.shape()[1]}) *
                               Reshape(Cast(weights, x.dtype()), {shape[0], shape[1], 1}),
                           1);
  const BoundLayout result = OrThrow(BoundLayout::Create(axes.result.value(), x.shape()));
  return FromLocal(Reshape(sums, result.LocalShape(world().rank())), result.layout(), x.shape());
}

MixtureOfExperts::MixtureOfExperts(World& world, int64_t width, int64_t hidden_width,
                                   const MixtureOptions& options)
    : Module(world), options_(options) {
  if (options.top_k < 1 || options.top_k > options.experts) {
    ThrowInvalid("MixtureOfExperts: a token can't go to ", options.top_k, " of ", options.experts,
                 " experts");
  }
  router_ =
      AddParameter("gate.weight", {options.experts, width}, OrUsual(options.initializer, width));
  experts_ = Add<Experts>("experts", options.experts, width, hidden_width, options.initializer);
  if (options.shared_width == 0) return;
  shared_ = Add<Mlp>("shared_experts", width, options.shared_width,
                     MlpOptions{.initializer = options.initializer});
}

Values MixtureOfExperts::Forward(const Values& inputs) {
  const DTensor& x = inputs[0];
  const DTensor logits = dtensor::Linear(x, router_->Use());
  auto [weights, choices] = TopK(Softmax(Cast(logits, DType::kF32)), options_.top_k);
  if (options_.normalizes_weights) weights = weights / Sum(weights, -1, true);
  const DTensor routed = experts_({x, choices, weights});
  return {{shared_ ? routed + shared_(x) : routed}, {{"router_logits", logits}}};
}

DTensor BalancingLoss(const std::vector<DTensor>& router_logits, int64_t top_k,
                      const std::optional<DTensor>& padding_mask) {
  const OperationScope scope("BalancingLoss");
  if (router_logits.empty()) ops::Fail("there are no logits");
  // For each expert: how often it was chosen, and then its probabilities' sum.
  std::optional<DTensor> sums;
  for (const DTensor& logits : router_logits) {
    const int last = ops::DimOf(logits, -1);
    if (last == 0) ops::Fail("the logits need a dim for the tokens");
    const DTensor probabilities = Softmax(Cast(logits, DType::kF32));
    const Sorted top = TopK(probabilities.Detach(), top_k);
    const DTensor chosen =
        ScatterAdd(probabilities.Detach() * 0, last, top.indices, top.values * 0 + 1);
    DTensor both = Concat({chosen, probabilities}, last);
    if (padding_mask) {
      Shape shape = logits.shape();
      shape.back() = 1;
      both = Where(Reshape(NotEqual(*padding_mask, 0), shape), both, 0);
    }
    both = Sum(both, Indices(last));
    sums = sums ? *sums + both : both;
  }
  const int64_t experts = sums->shape()[0] / 2;
  const std::vector<DTensor> totals = Split(ops::Reduced(*sums), 0, {experts, experts});
  const DTensor tokens = Maximum(Sum(totals[0].Detach()) / top_k, 1);
  return Sum(totals[0].Detach() * totals[1]) * experts / (tokens * tokens);
}

StyleEffects ExpertParallel::operator()(Module& module, const TensorAxis& axis) const {
  const auto* mixture = dynamic_cast<MixtureOfExperts*>(&module);
  if (mixture == nullptr)
    ThrowInvalid("ExpertParallel is for a MixtureOfExperts, and this is a ", module.type_name());
  Parameter &gate_up = mixture->experts().gate_up(), &down = mixture->experts().down();
  const Shard by_expert{.split = SplitRule::kEven};
  const Shard by_hidden{.dim = 1, .sections = {down.shape()[2], down.shape()[2]}};
  StyleEffects effects{.placements = {{&gate_up, keeps_experts_whole ? by_expert : by_hidden},
                                      {&down, keeps_experts_whole ? by_expert : Shard{2}}},
                       .on_inputs =
                           [=](Values& inputs) {
                             const OperationScope scope("ExpertParallel");
                             inputs.positional[0] =
                                 axis.Move(axis.Wrap(inputs[0], Replicate{}), Replicate{});
                           },
                       .on_outputs =
                           [axis, output = output](Values& outputs) {
                             const OperationScope scope("ExpertParallel");
                             outputs.positional[0] = axis.Move(outputs[0], output);
                           }};
  if (const std::optional<int> experts = axis.expert_axis())
    effects.placements_by_axis = {{&gate_up, *experts, by_expert}, {&down, *experts, by_expert}};
  if (Mlp* shared = mixture->shared_experts()) {
    // Their addend joins the others', and so needs no all-reduce of its own.
    for (const auto& [name, layer] : shared->ModulesMatching("*_proj")) {
      const Linear& linear = dynamic_cast<Linear&>(*layer);
      const LayerCut cut = name == "down_proj" ? LayerCut::Rowwise(linear, axis, {})
                                               : LayerCut::Colwise(linear, axis, {});
      effects.placements.insert(effects.placements.end(), cut.placements.begin(),
                                cut.placements.end());
    }
  }
  return effects;
}

}  // namespace dtensor::nn
