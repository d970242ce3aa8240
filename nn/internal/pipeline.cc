#include "dtensor/nn/internal/pipeline.h"

#include <deque>
#include <map>

#include "dtensor/base/hash.h"
#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/nn/internal/flat_values.h"
#include "dtensor/nn/internal/microbatch_passes.h"
#include "dtensor/nn/internal/schedule.h"
#include "dtensor/nn/internal/stages.h"
#include "dtensor/nn/internal/value_forms.h"

namespace dtensor::nn {
namespace {

// Every stage has the inputs, on its own mesh.
Values InputsOnStage(const Stages& stages, const Values& inputs) {
  return EachChanged(inputs, [&](const DTensor& x) {
    const MeshSpec* spec = x.layout().mesh_spec();
    if (spec == nullptr || spec->mesh != stages.mesh() || x.has_scale() ||
        !stages.mesh().Contains(x.world().rank()) ||
        !std::holds_alternative<Replicate>(spec->placements[stages.axis()])) {
      ThrowInvalid("a pipeline's ranks need each input on ", stages.mesh().ToString(),
                   ", replicated over the stages as by BatchLayout; this one is on ",
                   x.layout().ToString());
    }
    if (autograd::IsRecorded({&x, 1}))
      ThrowInvalid("no gradient flows to a pipeline's inputs; Detach this one");
    return OrThrow(
        DTensor::FromLocal(x.world(), x.local(), OnMesh(x.layout(), stages.own_mesh()), x.shape()));
  });
}

// Collective. `values` are given on the last stage.
Values FromLastStage(World& world, const Stages& stages, const Values* values) {
  const std::vector<int> group = stages.mesh().GroupAlong({stages.axis()}, world.rank());
  const DeviceMesh& last = stages.mesh_of(stages.count() - 1);
  std::optional<Values> reduced;
  std::optional<ValueForms> own;
  if (values != nullptr) {
    reduced = EachChanged(*values, [](const DTensor& x) { return ops::Reduced(x.Detach()); });
    own.emplace(*reduced, last);
  }
  const ValueForms forms = ValueForms::FromRoot(world, group, group.back(), own ? &*own : nullptr);
  const std::vector<DTensor> sources =
      reduced ? Flattened(*reduced) : forms.EmptyOn(world, last, false);
  return forms.Assembled(OrThrow(Redistribute(sources, VectorOf(sources, [&](const DTensor& x) {
                                                MeshSpec spec = *x.layout().mesh_spec();
                                                spec.mesh = stages.mesh();
                                                spec.placements[stages.axis()] = Replicate{};
                                                return OrThrow(Layout::Create(std::move(spec)));
                                              }))));
}

// One rank's part in a step. A hand-over is a redistribution from one stage's mesh to its
// neighbour's.
class StageRun {
 public:
  StageRun(Sequential& model, const std::vector<Values>& microbatches)
      : model_(model), world_(model.world()), stages_(*model.stages()) {
    for (const Values& inputs : microbatches)
      microbatches_.push_back({InputsOnStage(stages_, inputs)});
  }

  // It poisons the world before the hand-overs under way wait for their peers.
  template <typename Work>
  auto Guarded(Work work) {
    try {
      return work();
    } catch (const Error& error) {
      throw Error(world_.Poison(error.status()));
    } catch (const std::exception& error) {
      throw Error(world_.Poison(absl::UnknownError(error.what())));
    }
  }

  const Values& inputs(int microbatch) const { return microbatches_[microbatch].inputs; }

  // Only the last stage has a result.
  std::optional<Values> RunForward(int number) {
    Microbatch& microbatch = microbatches_[number];
    while (stages_.own() > 0 && !microbatch.received) FinishHandOver();
    Values outputs =
        model_.CallStage(microbatch.inputs, microbatch.received ? &*microbatch.received : nullptr);
    if (stages_.is_last()) return outputs;
    microbatch.made = EachChanged(outputs, ops::Reduced);
    return std::nullopt;
  }

  void AwaitGradients(int number) {
    while (!microbatches_[number].gradients) FinishHandOver();
  }

  void RunBackward(int number) {
    Microbatch& microbatch = microbatches_[number];
    const std::vector<DTensor> gradients =
        std::exchange(microbatch.gradients, std::nullopt).value();
    Backward(WithGradients(std::exchange(microbatch.made, std::nullopt).value()), gradients);
  }

  void StartHandOver(const PipelineAction& action) {
    const bool is_earlier = action.link == stages_.own();
    const DeviceMesh &earlier = stages_.mesh_of(action.link),
                     &later = stages_.mesh_of(action.link + 1);
    std::vector<DTensor> sources;
    std::vector<Layout> targets;
    const auto add = [&](const std::vector<DTensor>& tensors, const DeviceMesh& to) {
      for (const DTensor& x : tensors) {
        sources.push_back(x.Detach());
        targets.push_back(OnMesh(x.layout(), to));
      }
    };
    if (action.forward >= 0) {
      const ValueForms& forms = FormsOf(action.link, action.forward);
      add(is_earlier ? Flattened(microbatches_[action.forward].made.value())
                     : forms.EmptyOn(world_, earlier, /*gradients=*/false),
          later);
    }
    const size_t forward_count = sources.size();
    if (action.backward >= 0) {
      add(is_earlier ? KnownForms(action.link, action.backward).EmptyOn(world_, later, true)
                     : TakeInputGradients(action.backward),
          earlier);
    }
    const ScopedValue cause(Cause::Current(), {.operation = "a pipeline's hand-over"});
    moving_.push_back({action, forward_count, RedistributeAsync(sources, targets)});
  }

  void FinishAllHandOvers() {
    while (!moving_.empty()) FinishHandOver();
  }

 private:
  struct Microbatch {
    Values inputs;
    // From the stage before, for the stage after, and back from that one.
    std::optional<Values> received = std::nullopt;
    std::optional<Values> made = std::nullopt;
    std::optional<std::vector<DTensor>> gradients = std::nullopt;
  };
  struct HandOver {
    PipelineAction action;
    size_t forward_count;
    Pending<std::vector<DTensor>> tensors;
  };

  static std::vector<DTensor> WithGradients(const Values& values) {
    std::vector<DTensor> tensors = Flattened(values);
    std::erase_if(tensors, [](const DTensor& x) { return autograd::Access::EdgeOf(x).is_empty(); });
    return tensors;
  }

  std::vector<DTensor> TakeInputGradients(int number) {
    const Values received = std::exchange(microbatches_[number].received, std::nullopt).value();
    return VectorOf(WithGradients(received), [&](const DTensor& x) {
      const std::optional<DTensor> gradient = x.grad();
      return gradient ? *gradient
                      : OrThrow(DTensor::Zeros(world_, x.shape(), x.dtype(), x.layout()));
    });
  }

  std::pair<int, uint64_t> KeyOf(int link, int number) const {
    Hasher hasher;
    for (const std::string& name : NamesOf(inputs(number))) hasher.AddBytes(name);
    for (const DTensor& x : Flattened(inputs(number))) {
      hasher.Add(OnMesh(x.layout(), stages_.mesh()).hash()).Add(x.shape()).Add(x.dtype());
    }
    return {link, hasher.value()};
  }

  const ValueForms& KnownForms(int link, int number) const {
    return forms_.at(KeyOf(link, number));
  }

  // Telling them blocks, so a stage does that only for the first microbatch of each shape.
  const ValueForms& FormsOf(int link, int number) {
    std::optional<ValueForms> own;
    if (link == stages_.own()) own.emplace(microbatches_[number].made.value(), stages_.own_mesh());
    auto known = forms_.find(KeyOf(link, number));
    if (known == forms_.end()) {
      const std::vector<int> line = stages_.mesh().GroupAlong({stages_.axis()}, world_.rank());
      known = forms_
                  .emplace(KeyOf(link, number),
                           ValueForms::FromRoot(world_, {line[link], line[link + 1]}, line[link],
                                                own ? &*own : nullptr))
                  .first;
    }
    if (own && *own != known->second) {
      ThrowInvalid("stage ", link, " has made other shapes, dtypes or layouts of microbatch ",
                   number, " than of an earlier one like it");
    }
    return known->second;
  }

  void FinishHandOver() {
    auto& [action, forward_count, pending] = moving_.at(0);
    const std::vector<DTensor> tensors = OrThrow(pending.Wait());
    const auto middle = tensors.begin() + static_cast<int64_t>(forward_count);
    if (action.link == stages_.own() && action.backward >= 0)
      microbatches_[action.backward].gradients.emplace(middle, tensors.end());
    if (action.link != stages_.own() && action.forward >= 0) {
      microbatches_[action.forward].received =
          KnownForms(action.link, action.forward).Assembled({tensors.begin(), middle});
    }
    moving_.pop_front();
  }

  Sequential& model_;
  World& world_;
  const Stages& stages_;
  std::vector<Microbatch> microbatches_;
  std::map<std::pair<int, uint64_t>, ValueForms> forms_;
  std::deque<HandOver> moving_;
};

// Each stage has found one addend of the gradient of a parameter that it shares.
void SumTiedGradients(Sequential& model) {
  std::vector<DTensor> leaves, addends;
  for (const auto& [name, parameter] : model.Parameters()) {
    if (!parameter->is_trainable() || !model.stages()->SharesWithOthers(*parameter)) continue;
    const DTensor &value = parameter->value(), &own = parameter->OnStage();
    const std::optional<DTensor> gradient = own.grad();
    const Tensor local =
        gradient ? gradient->local()
                 : Tensor::Zeros(own.local().shape(), own.dtype(), own.world().allocator());
    own.SetGrad(std::nullopt);
    MeshSpec spec = *value.layout().mesh_spec();
    spec.placements[model.stages()->axis()] = Partial{};
    leaves.push_back(value);
    addends.push_back(OrThrow(DTensor::FromLocal(
        value.world(), local, OrThrow(Layout::Create(std::move(spec))), value.shape())));
  }
  Backward(leaves, addends);
}

}  // namespace

Values CallPipeline(Sequential& model, const Values& inputs) {
  const Stages& stages = *model.stages();
  const bool is_recording = autograd::IsRecording();
  const NoGradScope no_grad;
  StageRun run(model, {inputs});
  const Values outputs = run.Guarded([&] {
    const auto hand_over = [&](int link) {
      run.StartHandOver({.kind = PipelineAction::kHandOver, .forward = 0, .link = link});
    };
    if (stages.own() > 0) hand_over(stages.own() - 1);
    const std::optional<Values> made = run.RunForward(0);
    if (!stages.is_last()) hand_over(stages.own());
    run.FinishAllHandOvers();
    return FromLastStage(model.world(), stages, made ? &*made : nullptr);
  });
  return EachChanged(outputs, [&](DTensor x) {
    if (is_recording && IsFloating(x.dtype()))
      autograd::Access::EdgeOf(x).gap = autograd::Gap::kPipeline;
    return x;
  });
}

DTensor TrainPipeline(Sequential& model, const std::vector<Values>& microbatches,
                      const LossFunction& loss) {
  if (autograd::HeldGradients::Current() != nullptr) {
    ThrowInvalid(
        "ForwardBackward of a pipeline can't be inside AccumulateGradients; give it all the "
        "microbatches");
  }
  const Stages& stages = *model.stages();
  const int count = static_cast<int>(microbatches.size());
  StageRun run(model, microbatches);
  MicrobatchPasses passes(model.world(), count);
  std::optional<DTensor> last_loss;
  const auto act = [&](const PipelineAction& action) {
    if (action.kind == PipelineAction::kHandOver) return run.StartHandOver(action);
    if (action.kind == PipelineAction::kForward) {
      return passes.Forward(action.forward, [&] {
        const std::optional<Values> outputs = run.RunForward(action.forward);
        if (outputs) last_loss = passes.AddLoss(loss(*outputs, run.inputs(action.forward)));
      });
    }
    // A later stage's reductions can wait until it has handed its last gradients over.
    if (stages.own() == 0) passes.PrepareBackward(action.backward);
    if (last_loss) return Backward(*last_loss);
    run.AwaitGradients(action.backward);
    run.RunBackward(action.backward);
  };
  return run.Guarded([&] {
    AccumulateGradients([&] {
      for (const PipelineAction& action :
           OneForwardOneBackward(stages.count(), count, stages.own()))
        act(action);
    });
    run.FinishAllHandOvers();
    SumTiedGradients(model);
    const std::optional<Values> total =
        stages.is_last() ? std::optional<Values>(passes.TotalLoss()) : std::nullopt;
    return FromLastStage(model.world(), stages, total ? &*total : nullptr)[0];
  });
}

}  // namespace dtensor::nn
