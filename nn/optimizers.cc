#include "dtensor/nn/optimizers.h"

#include <cmath>
#include <numbers>
#include <set>

#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/training_state.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/option_checks.h"

namespace dtensor::nn {
namespace {

// Null on a rank outside the parameter's mesh, and before the parameter has state.
double* LearningRateIn(const StateDict& state) {
  const auto found = state.find(checkpoint::kLearningRateName);
  if (found == state.end() || found->second.local().num_elements() == 0) return nullptr;
  return found->second.local().data<double>();
}

DTensor RandomStreamState(World& world) {
  static_assert(sizeof(RandomStream) == 2 * sizeof(int64_t));
  const Tensor words = OrThrow(Tensor::Borrow(&DefaultRandomStream(world), {2}, DType::kI64));
  return OrThrow(DTensor::FromLocal(world, words, OrThrow(Layout::Replicated(world.ranks())), {2}));
}

}  // namespace

Optimizer::Optimizer(const std::vector<NamedParameter>& parameters,
                     std::vector<std::string> moment_names, double learning_rate)
    : moment_names_(std::move(moment_names)) {
  SetLearningRate(learning_rate);
  std::set<std::string> names;
  std::set<const Parameter*> seen;
  for (const NamedParameter& named : parameters) {
    if (!names.insert(named.name).second || !seen.insert(named.parameter.get()).second)
      ThrowInvalid("the optimiser is given the parameter ", Quoted(named.name), " twice");
    entries_.push_back({named});
  }
}

double Optimizer::learning_rate() const {
  for (const Entry& entry : entries_) {
    if (const double* rate = LearningRateIn(entry.state)) return *rate;
  }
  return learning_rate_;
}

void Optimizer::SetLearningRate(double rate) {
  ExpectInRange("learning_rate", rate);
  learning_rate_ = rate;
  for (const Entry& entry : entries_) {
    if (double* own = LearningRateIn(entry.state)) *own = rate;
  }
}

void Optimizer::EnsureState(Entry& entry) const {
  const DTensor& weight = entry.named.parameter->value();
  World& world = weight.world();
  if (entry.state.empty()) {
    // On the host, where each step reads them.
    const DeviceMesh& mesh = weight.layout().mesh();
    const Layout everywhere =
        OrThrow(Layout::Create(mesh, std::vector<Placement>(mesh.ndim(), Replicate{})));
    const auto scalar = [&](Scalar value, DType dtype) {
      const Tensor local =
          Tensor::Full(mesh.Contains(world.rank()) ? Shape{} : Shape{0}, value, dtype);
      return OrThrow(DTensor::FromLocal(world, local, everywhere, {}));
    };
    entry.state.emplace("step", scalar(0, DType::kI64));
    // One for each parameter, so that the states of several optimisers can be merged.
    entry.state.emplace(checkpoint::kLearningRateName, scalar(learning_rate(), DType::kF64));
    for (const std::string& name : moment_names_) {
      entry.state.emplace(
          name, autograd::Access::Like(
                    weight, Tensor::Zeros(weight.local().shape(), DType::kF32, world.allocator())));
    }
  }
  if (weight.dtype() != DType::kF32 && !entry.state.contains("master")) {
    entry.state.emplace("master",
                        autograd::Access::Like(weight, math::Cast(weight.local(), DType::kF32)));
  }
  for (const auto& [name, tensor] : entry.state) {
    if (name == "step" || name == checkpoint::kLearningRateName ||
        tensor.bound_layout() == weight.bound_layout())
      continue;
    ThrowInvalid("the layout of ", Quoted(entry.named.name),
                 " has changed; make the optimiser after Parallelize");
  }
}

void Optimizer::Step() {
  // What may fail comes first, so that no parameter is left a step behind.
  for (Entry& entry : entries_) {
    if (entry.named.parameter->grad()) EnsureState(entry);
  }
  math::Batch batch;
  for (Entry& entry : entries_) {
    const std::optional<DTensor> gradient = entry.named.parameter->grad();
    if (!gradient) continue;
    World& world = gradient->world();
    const ops::RankThreads threads(world);
    if (!gradient->layout().mesh().Contains(world.rank())) continue;
    const Tensor& weight = entry.named.parameter->value().local();
    const bool has_master = weight.dtype() != DType::kF32;
    Update update{weight,
                  has_master ? entry.state.at("master").local() : weight,
                  gradient->local().To(weight.device()),
                  {},
                  ++*entry.state.at("step").local().data<int64_t>(),
                  *LearningRateIn(entry.state),
                  batch,
                  entry.named.parameter->value()};
    for (const std::string& name : moment_names_)
      update.moments.push_back(entry.state.at(name).local());
    if (has_master && !takes_over_changes()) math::TakeOverChanges(update.master, weight);
    Apply(update);
    weight.MarkWritten();
  }
  batch.Run();
  FinishStep();
}

void Optimizer::ZeroGrad() {
  for (const Entry& entry : entries_) entry.named.parameter->ZeroGrad();
}

StateDict Optimizer::State() {
  StateDict state;
  for (Entry& entry : entries_) {
    if (!entry.named.parameter->is_trainable()) continue;
    EnsureState(entry);
    for (const auto& [name, tensor] : entry.state)
      state.emplace(absl::StrCat(checkpoint::kOptimizerStatePrefix, entry.named.name, ".", name),
                    tensor);
  }
  if (!entries_.empty())
    state.emplace(models::kRandomStreamName,
                  RandomStreamState(entries_[0].named.parameter->world()));
  return state;
}

Sgd::Sgd(const std::vector<NamedParameter>& parameters, const SgdOptions& options)
    : Optimizer(parameters,
                std::vector<std::string>(options.momentum != 0 ? 1 : 0, "momentum_buffer"),
                options.learning_rate),
      options_(options) {
  ExpectInRange("momentum", options.momentum);
  ExpectInRange("weight_decay", options.weight_decay);
}

void Sgd::Apply(const Update& update) {
  const bool has_buffer = !update.moments.empty();
  math::Launcher(math::Kernel::kSgd, update.weight.shape())
      .Add({update.weight, update.master, update.gradient,
            has_buffer ? math::Input(update.moments[0]) : 0})
      .WithInteger(has_buffer)
      .WithReals({options_.weight_decay, options_.momentum, update.learning_rate})
      .RunIn(update.batch);
}

AdamW::AdamW(const std::vector<NamedParameter>& parameters, const AdamWOptions& options)
    : Optimizer(parameters, {"exp_avg", "exp_avg_sq"}, options.learning_rate), options_(options) {
  ExpectInRange("beta1", options.beta1, 1);
  ExpectInRange("beta2", options.beta2, 1);
  ExpectInRange("epsilon", options.epsilon);
  ExpectInRange("weight_decay", options.weight_decay);
}

void AdamW::Apply(const Update& update) {
  const double rate = update.learning_rate, beta1 = options_.beta1, beta2 = options_.beta2;
  const auto step = static_cast<double>(update.step);
  math::Launcher(math::Kernel::kAdamW, update.weight.shape())
      .Add({update.weight, update.master, update.moments[0], update.moments[1], update.gradient})
      .WithReals({1 - rate * options_.weight_decay, 1 - beta1, 1 - beta2,
                  rate / (1 - std::pow(beta1, step)), 1 / std::sqrt(1 - std::pow(beta2, step)),
                  options_.epsilon})
      .RunIn(update.batch);
}

double LearningRateSchedule::operator()(int64_t step) const {
  ExpectInRange("peak", peak);
  ExpectInRange("final_rate", final_rate);
  const int64_t decaying = decay_steps.value_or(total_steps - warmup_steps);
  const bool fits =
      total_steps == 0 ? !decay_steps : decaying >= 0 && decaying <= total_steps - warmup_steps;
  if (step < 0 || warmup_steps < 0 || total_steps < 0 || !fits) {
    ThrowInvalid("a schedule of ", total_steps, " steps, with ", warmup_steps, " of warm-up",
                 decay_steps ? absl::StrCat(" and ", decaying, " of decay") : "", ", has no step ",
                 step);
  }
  if (step < warmup_steps)
    return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (total_steps == 0 || step < total_steps - decaying) return peak;
  if (step >= total_steps) return final_rate;
  const double left = static_cast<double>(total_steps - step) / static_cast<double>(decaying);
  return std::lerp(final_rate, peak,
                   decay == Decay::kLinear ? left : (1 - std::cos(std::numbers::pi * left)) / 2);
}

}  // namespace dtensor::nn
