#include "dtensor/dtensor/ops/operator.h"

#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/sharding.h"

namespace dtensor {
namespace {

thread_local StrictScope::Allow allowed_changes = StrictScope::Allow::kEverything;

}  // namespace

StrictScope::StrictScope(Allow allow) : outer_(std::exchange(allowed_changes, allow)) {}
StrictScope::~StrictScope() { allowed_changes = outer_; }

namespace ops {

using autograd::Access;

// One call of an operator, from its inputs to its node in the graph.
class Application {
 public:
  using Outputs = absl::InlinedVector<DTensor, 1>;

  static Outputs Run(const Operator& op, absl::Span<const DTensor> inputs) {
    const OperationScope scope(op.name);
    const std::shared_ptr<const Sharding> sharding = Decide(op, inputs);
    World& world = inputs[0].world();
    absl::InlinedVector<DTensor, 3> moved;
    if (std::ranges::any_of(sharding->changes,
                            [](auto change) { return change != Sharding::Change::kNone; })) {
      for (size_t i = 0; i < inputs.size(); ++i) moved.push_back(Prepared(inputs[i], *sharding, i));
      inputs = moved;
    }
    const bool is_recorded = autograd::IsRecorded(inputs);
    LocalForward call(world, *sharding);
    call.dtypes_ = op.dtypes;
    call.dtypes_.resize(sharding->outputs.size(), inputs[0].dtype());
    call.results_.resize(sharding->outputs.size());
    RunLocally(call, [&] {
      const Device device = world.device();
      for (const DTensor& input : inputs) {
        LocalCall::Slot& slot = call.slots_.emplace_back(input.local(), input.original_dtype(),
                                                         is_recorded && input.requires_grad());
        if (slot.tensor.device() != device) slot.tensor = slot.tensor.To(device);
        if (input.has_scale()) slot.scale = input.scale().local().To(device);
      }
      if (sharding->is_member) op.forward(call);
      for (int i = 0; i < std::ssize(call.results_); ++i) {
        if (!sharding->is_member) call.NewOutput(i);
        CheckResult("output ", i, call.results_[i], sharding->outputs[i], call.dtypes_[i]);
      }
    });
    Outputs outputs;
    for (size_t i = 0; i < call.results_.size(); ++i) {
      outputs.push_back(
          Access::Make(world, sharding->outputs[i].layout, std::move(call.results_[i])));
      if (op.scales == Operator::Scales::kPassOn && inputs[0].has_scale())
        outputs[i] = WithScaleOf(outputs[i], inputs[0]);
    }
    is_recorded ? Remember(op, sharding, inputs, call, absl::MakeSpan(outputs))
                : autograd::PassOnGaps(inputs, absl::MakeSpan(outputs));
    return outputs;
  }

 private:
  // What a call leaves for Backward.
  struct Memory {
    autograd::Gradients operator()(absl::Span<const DTensor> output_gradients) {
      for (const auto& [input, regather] : std::exchange(regathered, {}))
        slots[input].tensor = regather->gathered.value().local();
      if (!SplitsInTwo()) return Compute(output_gradients);
      Memory late = *this;
      late.versions.clear();
      late.slots[late_input].tensor = {};
      for (int i = 0; i < std::ssize(slots); ++i)
        (i == late_input ? slots : late.slots)[i].needs_gradient = false;
      autograd::Gradients gradients = Compute(output_gradients);
      gradients[late_input] = autograd::Gradient::Later(
          [late = std::move(late),
           kept = Outputs(output_gradients.begin(), output_gradients.end())]() mutable {
            return late.Compute(kept)[late.late_input].value.value();
          });
      return gradients;
    }

    bool SplitsInTwo() const {
      return late_input > 0 && late_input < std::ssize(slots) && slots[0].needs_gradient &&
             slots[late_input].needs_gradient &&
             autograd::IsWorthOverlapping(*world, sharding->inputs[0].gradient_layout.layout());
    }

    autograd::Gradients Compute(absl::Span<const DTensor> output_gradients) {
      LocalBackward call(*world, *sharding);
      call.slots_ = std::move(slots);
      call.saved_ = std::move(saved);
      call.output_gradients_ = output_gradients;
      call.results_.resize(call.slots_.size());
      autograd::Gradients gradients(call.slots_.size());
      RunLocally(call, [&] {
        for (const auto& [storage, version] : versions) {
          if (storage.version() == version) continue;
          ThrowInvalid(autograd::kSavedTensorHasChanged);
        }
        versions.clear();
        if (sharding->is_member) backward(call);
        for (int i = 0; i < std::ssize(gradients); ++i) {
          if (!call.needs_gradient(i)) continue;
          if (!sharding->is_member) call.NewGradient(i);
          CheckResult("the gradient of input ", i, call.results_[i], sharding->inputs[i],
                      call.input_dtype(i));
          gradients[i] = Access::Make(*world, sharding->inputs[i].gradient_layout,
                                      std::move(call.results_[i]));
        }
      });
      return gradients;
    }

    void Watch(const Tensor& tensor) {
      versions.emplace_back(tensor.storage(), tensor.storage().version());
    }

    World* world;
    std::shared_ptr<const Sharding> sharding;
    std::function<void(LocalBackward&)> backward;
    int late_input;
    absl::InlinedVector<LocalCall::Slot, 3> slots = {};
    std::vector<Tensor> saved = {};
    // Inputs that are kept as the shards that they were gathered from.
    std::vector<std::pair<int, std::shared_ptr<autograd::Regather>>> regathered = {};
    absl::InlinedVector<std::pair<Storage, uint32_t>, 3> versions = {};
  };

  // Every rank finds these errors alike, before any communication.
  static std::shared_ptr<const Sharding> Decide(const Operator& op,
                                                absl::Span<const DTensor> inputs) try {
    if (inputs.empty()) ThrowInvalid("an operator needs an input");
    for (const DTensor& input : inputs) {
      if (input.has_scale() && op.scales == Operator::Scales::kRefuse)
        ThrowInvalid("it doesn't take float8; use FromFloat8");
      if (input.has_scale() && op.scales == Operator::Scales::kPassOn &&
          !Access::ScaleOf(input).is_per_tensor())
        ThrowInvalid(kNeedsOneScale);
      if (&input == &inputs[0]) continue;
      if (&input.world() != &inputs[0].world()) ThrowInvalid("the inputs must be in one world");
      if (input.is_local() != inputs[0].is_local()) {
        ThrowInvalid(
            "one input is local and another is distributed; give the local one a layout "
            "with FromLocal");
      }
    }
    std::shared_ptr<const Sharding> sharding = FindSharding(op.rule, op.output_layouts, inputs);
    if (allowed_changes == StrictScope::Allow::kEverything) return sharding;
    const auto least = allowed_changes == StrictScope::Allow::kNothing
                           ? Sharding::Change::kLocal
                           : Sharding::Change::kCommunicate;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (sharding->changes[i] < least) continue;
      throw Error(absl::FailedPreconditionError(absl::StrCat(
          "strict mode forbids redistributing input ", i, " from ", inputs[i].layout().ToString(),
          " to ", sharding->inputs[i].layout.layout().ToString(), "; redistribute it yourself")));
    }
    return sharding;
  } catch (const Error& error) {
    throw Error(InOperation(error.status()));
  }

  static DTensor Prepared(const DTensor& input, const Sharding& sharding, size_t index) {
    const BoundLayout& layout = sharding.inputs[index].layout;
    const Sharding::Change change = sharding.changes[index];
    // Its scales may need another layout even if it doesn't.
    if (change == Sharding::Change::kNone ||
        (change == Sharding::Change::kRelabel && !input.has_scale()))
      return Access::Relabelled(input, layout);
    return OrThrow(input.Redistribute(layout.layout()));
  }

  // The other ranks may not share a failure of a local function, and must not wait for this one.
  template <typename Work>
  static void RunLocally(const LocalCall& call, Work work) {
    World& world = call.world_;
    const std::vector<int>& ranks = call.sharding_.inputs[0].layout.layout().ranks();
    try {
      const RankThreads threads(world);
      work();
    } catch (const Error& error) {
      const absl::Status status = InOperation(error.status());
      throw Error(absl::IsInvalidArgument(status) ? FailTogether(world, ranks, status)
                                                  : world.Poison(status));
    } catch (const std::exception& error) {
      throw Error(world.Poison(InOperation(absl::UnknownError(error.what()))));
    }
  }

  static void CheckResult(std::string_view what, int index, const Tensor& result,
                          const Sharding::Operand& operand, DType dtype) {
    if (!result.defined()) ThrowInvalid(what, index, " was not set");
    if (result.shape() == operand.local_shape && result.dtype() == dtype) return;
    ThrowInvalid(what, index, " is ", TypeToString(result.dtype(), result.shape()),
                 ", and must be ", TypeToString(dtype, operand.local_shape));
  }

  static void Remember(const Operator& op, const std::shared_ptr<const Sharding>& sharding,
                       absl::Span<const DTensor> inputs, LocalForward& call,
                       absl::Span<DTensor> outputs) {
    if (!op.backward) {
      autograd::Record(inputs, outputs, [](absl::Span<const DTensor>) -> autograd::Gradients {
        ops::Fail("it has no backward function; add one, or Detach its inputs");
      });
      return;
    }
    Memory memory{&call.world_, sharding, op.backward, op.late_input};
    std::vector<std::shared_ptr<autograd::Regather>> regathers;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      LocalCall::Slot& slot = memory.slots.emplace_back(std::move(call.slots_[i]));
      const std::shared_ptr<const DTensor>& shards = Access::ShardsOf(inputs[i]);
      const bool is_kept = std::ranges::count(call.kept_, i) > 0;
      if (is_kept) memory.Watch(shards != nullptr ? shards->local() : slot.tensor);
      if (is_kept && shards != nullptr) {
        regathers.push_back(std::make_shared<autograd::Regather>(
            *shards, sharding->inputs[i].layout.layout(), autograd::NameOf(inputs[i])));
        memory.regathered.emplace_back(i, regathers.back());
      }
      if (!is_kept || shards != nullptr) slot.tensor = {};
    }
    memory.saved = std::move(call.saved_);
    for (const Tensor& tensor : memory.saved) memory.Watch(tensor);
    absl::InlinedVector<BoundLayout, 1> layouts;
    for (const Sharding::Operand& output : sharding->outputs)
      layouts.push_back(output.gradient_layout);
    if (autograd::Node* node = autograd::Record(inputs, outputs, std::move(memory), layouts))
      node->regathers = std::move(regathers);
  }
};

}  // namespace ops

DTensor Apply(const Operator& op, absl::Span<const DTensor> inputs) {
  ops::Application::Outputs outputs = ops::Application::Run(op, inputs);
  if (outputs.size() == 1) return std::move(outputs[0]);
  ThrowInvalid(op.name, " has ", outputs.size(), " outputs; call ApplyForAllOutputs");
}

std::vector<DTensor> ApplyForAllOutputs(const Operator& op, absl::Span<const DTensor> inputs) {
  const ops::Application::Outputs outputs = ops::Application::Run(op, inputs);
  return {outputs.begin(), outputs.end()};
}

}  // namespace dtensor
