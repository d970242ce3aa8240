// Every form of Redistribute: one tensor or many, into new tensors or given ones, now or later.

#include <algorithm>
#include <set>

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/collectives/internal/transport.h"
#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/prepared_move.h"
#include "dtensor/redistribute/internal/redistribution.h"

namespace dtensor {
namespace {

const Layout* LayoutOf(const Layout* target) { return target; }
const Layout* LayoutOf(const DTensor* target) { return &target->layout(); }

// Copies of `output` share its memory but not its place in the graph, so that can't be changed.
absl::Status CheckNoGradientIsLost(const DTensor& tensor, const DTensor& output) {
  const autograd::Edge &from = autograd::Access::EdgeOf(tensor),
                       &to = autograd::Access::EdgeOf(output);
  if (!autograd::IsRecording() ||
      (from.node == to.node && from.output == to.output && from.gap == to.gap))
    return absl::OkStatus();
  if (!from.is_empty()) {
    return Invalid(
        "RedistributeInto passes no gradient, and this tensor requires one, or has the values of "
        "one that does; use "
        "Redistribute, or to copy only the values, Detach it or use a NoGradScope");
  }
  if (to.node == nullptr || to.node->is_leaf()) return absl::OkStatus();
  return Invalid(
      "RedistributeInto would overwrite an operator's result, whose gradient would still "
      "go to that operator; use Redistribute, or Detach the output");
}

absl::Status CheckTarget(const DTensor& tensor, const Layout& target) {
  if (tensor.has_scale() && target.reduction())
    return Invalid("float8 is never summed, so it can't be made Partial; use FromFloat8 first");
  return absl::OkStatus();
}
absl::Status CheckTarget(const DTensor& tensor, const DTensor& output) {
  if (tensor.has_scale() || output.has_scale())
    return Invalid("RedistributeInto can't write a float8 scale; use Redistribute");
  if (!autograd::Access::EdgeOf(tensor).is_empty() || output.requires_grad())
    DT_RETURN_IF_ERROR(CheckNoGradientIsLost(tensor, output));
  if (output.shape() == tensor.shape() && output.dtype() == tensor.dtype()) return absl::OkStatus();
  return Invalid("can't redistribute ", TypeToString(tensor.dtype(), tensor.shape()), " into ",
                 TypeToString(output.dtype(), output.shape()),
                 "; give an output of the same shape and dtype");
}

template <typename Target>
absl::StatusOr<std::shared_ptr<const Redistribution>> FindPlan(absl::Span<const DTensor> tensors,
                                                               absl::Span<const Target> targets) {
  if (targets.size() != tensors.size()) {
    return Invalid("there are ", tensors.size(), " tensors and ", targets.size(),
                   " targets; give one target per tensor");
  }
  if (tensors.empty()) return nullptr;
  World& world = tensors.front().world();
  absl::InlinedVector<Redistribution::Request, 1> requests;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (&tensors[i].world() != &world)
      return Invalid("the tensors of one call must be in one world");
    DT_RETURN_IF_ERROR(CheckTarget(tensors[i], targets[i]));
    if (tensors[i].is_local() && *LayoutOf(&targets[i]) != tensors[i].layout()) {
      return Invalid(
          "a local tensor has no layout to redistribute from; give it one with FromLocal");
    }
    requests.push_back({&tensors[i].bound_layout(), LayoutOf(&targets[i]), tensors[i].dtype()});
  }
  return Redistribution::Find(world, requests, /*may_share=*/std::is_same_v<Target, Layout>);
}

// The plan of a call that moves one plain tensor as an earlier call did, or else null. A small call
// takes a microsecond, so such a one skips the bookkeeping of batches.
const Redistribution* RepeatedPlan(const DTensor& tensor, const Layout& to, bool may_share) {
  if (tensor.has_scale() || tensor.is_local()) return nullptr;
  const Redistribution::Request request{&tensor.bound_layout(), &to, tensor.dtype()};
  const Redistribution* plan = Redistribution::FindCached(tensor.world(), {&request, 1}, may_share);
  return plan != nullptr && plan->items[0].slot != Redistribution::kShared ? plan : nullptr;
}

absl::Status RunPlan(World& world, const Redistribution& plan, absl::Span<const Tensor> inputs,
                     absl::Span<const Tensor> outputs) {
  Cause& cause = Cause::Current();
  const ScopedValue traced(cause.redistribution, &plan);
  return world.communicator().Run(*plan.exchange, inputs, outputs, cause.subject);
}

}  // namespace

// Finds the exchange for a call and gathers its tensors. For one tensor it allocates nothing but
// the result, from the arena.
class RedistributeCall {
 public:
  // For a plan from RepeatedPlan.
  [[gnu::flatten]] static absl::StatusOr<DTensor> Repeat(const DTensor& source,
                                                         const Redistribution& plan) {
    World& world = source.world();
    const Exchange::Slot& slot = plan.exchange->exchange().outputs[0];
    absl::StatusOr<Storage> storage =
        world.allocator().Allocate(NumElements(slot.shape) * SizeOf(slot.dtype));
    if (!storage.ok()) return world.Poison(storage.status());
    DTensor result(world, plan.items[0].to, Tensor(*std::move(storage), slot.shape, slot.dtype));
    DT_RETURN_IF_ERROR(RunPlan(world, plan, {&source.local_, 1}, {&result.local_, 1}));
    autograd::ShareGradient(source, result);
    return result;
  }

  absl::Status ToLayouts(absl::Span<const DTensor> tensors, absl::Span<const Layout> to) {
    if (std::ranges::any_of(tensors, &DTensor::has_scale)) {
      DT_RETURN_IF_ERROR(AppendScales(tensors, to));
      tensors = with_scales_;
      to = layouts_with_scales_;
    }
    DT_RETURN_IF_ERROR(Find(tensors, to));
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (plan_->items[i].slot == Redistribution::kShared) continue;
      const Exchange::Slot& slot = plan_->exchange->exchange().outputs[outputs_.size()];
      absl::StatusOr<Tensor> output = Tensor::Allocate(slot.shape, slot.dtype, world_->allocator());
      if (!output.ok()) return world_->Poison(output.status());
      inputs_.push_back(tensors[i].local_);
      outputs_.push_back(*std::move(output));
    }
    return absl::OkStatus();
  }

  absl::Status ToOutputs(absl::Span<const DTensor> tensors, absl::Span<const DTensor> outputs) {
    for (const DTensor& tensor : tensors) inputs_.push_back(tensor.local_);
    for (const DTensor& output : outputs) outputs_.push_back(output.local_);
    return Find(tensors, outputs);
  }

  absl::Status Run() {
    return plan_ ? RunPlan(*world_, *plan_, inputs_, outputs_) : absl::OkStatus();
  }

  const std::shared_ptr<const Redistribution>& plan() const { return plan_; }

  Handle Start() {
    if (!plan_) return Handle();
    const ScopedValue traced(Cause::Current().redistribution, plan_.get());
    return world_->communicator().Start(plan_->exchange, {inputs_.begin(), inputs_.end()},
                                        {outputs_.begin(), outputs_.end()},
                                        Cause::Current().subject);
  }

  // These take the outputs, in order, so they come after Run or Start.
  DTensor TakeResult(const DTensor& source, size_t index) {
    const Redistribution::Item& item = plan_->items[index];
    const bool is_shared = item.slot == Redistribution::kShared;
    DTensor result(*world_, item.to,
                   is_shared ? Tensor(source.local_) : std::move(outputs_[item.slot]));
    autograd::ShareGradient(source, result);
    if (source.has_scale()) {
      const size_t own = next_scale_++;
      DTensor scale = TakeResult(with_scales_[own], own);
      if (!is_shared && plan_->items[own].slot == Redistribution::kShared)
        scale.local_ = scale.local_.Clone();
      autograd::Access::SetScale(result,
                                 {std::move(scale), source.float8_->block, source.original_dtype(),
                                  is_shared && source.float8_->is_of_a_part});
    }
    return result;
  }

  std::vector<DTensor> TakeResults(absl::Span<const DTensor> sources) {
    std::vector<DTensor> results;
    results.reserve(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) results.push_back(TakeResult(sources[i], i));
    return results;
  }

 private:
  // Scales travel in the same batch, after the tensors. Find reports a target that doesn't fit.
  absl::Status AppendScales(absl::Span<const DTensor> tensors, absl::Span<const Layout> to) try {
    with_scales_.assign(tensors.begin(), tensors.end());
    layouts_with_scales_.assign(to.begin(), to.end());
    next_scale_ = tensors.size();
    for (size_t i = 0; i < tensors.size() && tensors.size() == to.size(); ++i) {
      if (!tensors[i].has_scale()) continue;
      with_scales_.push_back(tensors[i].scale());
      const absl::StatusOr<BoundLayout> target = BoundLayout::Create(to[i], tensors[i].shape());
      layouts_with_scales_.push_back(
          target.ok() ? ScaleLayout(tensors[i].world(), *target, tensors[i].float8_->block).layout()
                      : to[i]);
    }
    return absl::OkStatus();
  } catch (const Error& error) {
    return error.status();
  }

  template <typename Target>
  absl::Status Find(absl::Span<const DTensor> tensors, absl::Span<const Target> targets) {
    auto found = FindPlan(tensors, targets);
    if (tensors.empty()) return found.status();
    world_ = &tensors.front().world();
    if (found.ok()) {
      plan_ = *std::move(found);
      return absl::OkStatus();
    }
    std::set<int> ranks;
    for (const DTensor& tensor : tensors)
      ranks.insert(tensor.layout().ranks().begin(), tensor.layout().ranks().end());
    for (const Target& target : targets)
      ranks.insert(LayoutOf(&target)->ranks().begin(), LayoutOf(&target)->ranks().end());
    return FailTogether(*world_, {ranks.begin(), ranks.end()}, found.status());
  }

  World* world_ = nullptr;
  // Null if there are no tensors.
  std::shared_ptr<const Redistribution> plan_;
  absl::InlinedVector<Tensor, 1> inputs_;
  absl::InlinedVector<Tensor, 1> outputs_;
  std::vector<DTensor> with_scales_;
  std::vector<Layout> layouts_with_scales_;
  size_t next_scale_ = 0;
};

absl::StatusOr<DTensor> DTensor::Redistribute(const Layout& to) const {
  if (const Redistribution* plan = RepeatedPlan(*this, to, /*may_share=*/true))
    return RedistributeCall::Repeat(*this, *plan);
  RedistributeCall call;
  DT_RETURN_IF_ERROR(call.ToLayouts({this, 1}, {&to, 1}));
  DT_RETURN_IF_ERROR(call.Run());
  return call.TakeResult(*this, 0);
}

absl::StatusOr<DTensor> DTensor::Redistribute(const std::vector<Placement>& placements) const {
  const absl::StatusOr<Layout> to = Layout::Create(layout().mesh(), placements);
  return to.ok() ? Redistribute(*to) : FailTogether(*world_, layout().ranks(), to.status());
}

absl::Status DTensor::RedistributeInto(const DTensor& output) const {
  const Redistribution* plan = RepeatedPlan(*this, output.layout(), /*may_share=*/false);
  if (plan != nullptr && CheckTarget(*this, output).ok())
    return RunPlan(*world_, *plan, {&local_, 1}, {&output.local_, 1});
  return dtensor::RedistributeInto({this, 1}, {&output, 1});
}

Pending<DTensor> DTensor::RedistributeAsync(const Layout& to) const {
  RedistributeCall call;
  if (const absl::Status status = call.ToLayouts({this, 1}, {&to, 1}); !status.ok()) {
    return Pending<DTensor>(status);
  }
  Handle handle = call.Start();
  return {std::move(handle), call.TakeResult(*this, 0)};
}

Handle DTensor::RedistributeIntoAsync(const DTensor& output) const {
  return dtensor::RedistributeIntoAsync({this, 1}, {&output, 1});
}

struct PreparedMove::Data {
  DTensor source;
  DTensor output;
  std::shared_ptr<const Redistribution> plan;
  // Null if each run must be checked, or gains nothing.
  std::shared_ptr<RepeatedCall> call = nullptr;
};

absl::StatusOr<PreparedMove> PreparedMove::Create(const DTensor& source, const DTensor& output) {
  RedistributeCall call;
  DT_RETURN_IF_ERROR(call.ToOutputs({&source, 1}, {&output, 1}));
  const auto data = std::make_shared<Data>(source, output, call.plan());
  if (autograd::Access::EdgeOf(source).is_empty() && !output.requires_grad()) {
    data->call = source.world().communicator().Repeat(*data->plan->exchange, data->source.local(),
                                                      data->output.local());
  }
  return PreparedMove(data);
}

absl::Status PreparedMove::Run() const {
  Communicator& communicator = data_->source.world().communicator();
  if (!data_->call || communicator.observer() != nullptr || !Cause::Current().subject.empty())
    return data_->source.RedistributeInto(data_->output);
  data_->output.local().MarkWritten();
  return communicator.Run(*data_->call, data_->source.local(), data_->output.local());
}

Handle PreparedMove::Start() const { return data_->source.RedistributeIntoAsync(data_->output); }

absl::StatusOr<std::vector<DTensor>> Redistribute(absl::Span<const DTensor> tensors,
                                                  absl::Span<const Layout> to) {
  RedistributeCall call;
  DT_RETURN_IF_ERROR(call.ToLayouts(tensors, to));
  DT_RETURN_IF_ERROR(call.Run());
  return call.TakeResults(tensors);
}

absl::Status RedistributeInto(absl::Span<const DTensor> tensors,
                              absl::Span<const DTensor> outputs) {
  RedistributeCall call;
  DT_RETURN_IF_ERROR(call.ToOutputs(tensors, outputs));
  return call.Run();
}

Handle RedistributeIntoAsync(absl::Span<const DTensor> tensors, absl::Span<const DTensor> outputs) {
  RedistributeCall call;
  const absl::Status status = call.ToOutputs(tensors, outputs);
  return status.ok() ? call.Start() : Handle(status);
}

Pending<std::vector<DTensor>> RedistributeAsync(absl::Span<const DTensor> tensors,
                                                absl::Span<const Layout> to) {
  RedistributeCall call;
  if (const absl::Status status = call.ToLayouts(tensors, to); !status.ok()) {
    return Pending<std::vector<DTensor>>(status);
  }
  Handle handle = call.Start();
  return {std::move(handle), call.TakeResults(tensors)};
}

}  // namespace dtensor
