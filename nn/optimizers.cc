#include "dtensor/nn/optimizers.h"

#include <cmath>
#include <set>

#include "dtensor/dtensor/graph.h"
#include "dtensor/dtensor/ops/rank_threads.h"
#include "dtensor/dtensor/ops/support.h"
#include "dtensor/tensor/text.h"

namespace dtensor::nn {
namespace {

using math::Function;

void ExpectInRange(std::string_view name, double value, double limit = INFINITY) {
  if (value >= 0 && value < limit) return;
  throw Error(Invalid(name, " is ", value, "; it must be at least 0, and less than ", limit));
}

// Takes over the elements that someone else has changed in the weight, as by loading it.
void CatchUp(const Tensor& master, const Tensor& weight) {
  const Tensor is_same = Tensor::Empty(master.shape(), DType::kBool, master.allocator());
  math::Map(is_same, Function::kEqual, math::Cast(master, weight.dtype()), weight);
  math::Map(master, Function::kWhere, is_same, master, weight);
}

}  // namespace

Optimizer::Optimizer(const std::vector<NamedParameter>& parameters,
                     std::vector<std::string> moment_names)
    : moment_names_(std::move(moment_names)) {
  std::set<std::string> names;
  std::set<const Parameter*> seen;
  for (const NamedParameter& named : parameters) {
    if (!names.insert(named.name).second || !seen.insert(named.parameter.get()).second) {
      throw Error(Invalid("the optimiser is given the parameter ", Quoted(named.name), " twice"));
    }
    entries_.push_back({named});
  }
}

void Optimizer::EnsureState(Entry& entry) const {
  const DTensor& weight = entry.named.parameter->value();
  World& world = weight.world();
  const auto alike = [&](Tensor local) {
    return autograd::Access::Make(world, weight.bound_layout(), std::move(local));
  };
  if (entry.state.empty()) {
    // On the host, where each step reads it.
    const DeviceMesh& mesh = weight.layout().mesh();
    const Layout everywhere =
        OrThrow(Layout::Create(mesh, std::vector<Placement>(mesh.ndim(), Replicate{})));
    const Tensor step =
        Tensor::Zeros(mesh.Contains(world.rank()) ? Shape{} : Shape{0}, DType::kI64);
    entry.state.emplace("step", OrThrow(DTensor::FromLocal(world, step, everywhere, {})));
    for (const std::string& name : moment_names_) {
      entry.state.emplace(
          name, alike(Tensor::Zeros(weight.local().shape(), DType::kF32, world.allocator())));
    }
  }
  if (weight.dtype() != DType::kF32 && !entry.state.contains("master")) {
    entry.state.emplace("master", alike(math::Cast(weight.local(), DType::kF32)));
  }
  for (const auto& [name, tensor] : entry.state) {
    if (name == "step" || tensor.bound_layout() == weight.bound_layout()) continue;
    throw Error(Invalid("the layout of ", Quoted(entry.named.name),
                        " has changed; make the optimiser after Parallelize"));
  }
}

void Optimizer::Step() {
  for (Entry& entry : entries_) {
    const std::optional<DTensor> gradient = entry.named.parameter->grad();
    if (!gradient) continue;
    World& world = gradient->world();
    const ops::RankThreads threads(world);
    EnsureState(entry);
    if (!gradient->layout().mesh().Contains(world.rank())) continue;
    const Tensor& weight = entry.named.parameter->value().local();
    const bool has_master = weight.dtype() != DType::kF32;
    Update update{weight,
                  has_master ? entry.state.at("master").local() : weight,
                  gradient->local().To(weight.device()),
                  {},
                  ++*entry.state.at("step").local().data<int64_t>()};
    for (const std::string& name : moment_names_)
      update.moments.push_back(entry.state.at(name).local());
    const bool is_untouched = entry.version &&
                              entry.version->first.block() == weight.storage().block() &&
                              entry.version->second == weight.storage().version();
    if (has_master && !is_untouched) CatchUp(update.master, weight);
    Apply(update);
    weight.MarkWritten();
    entry.version = {weight.storage(), weight.storage().version()};
  }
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
      state.emplace(absl::StrCat("optimizer.state.", entry.named.name, ".", name), tensor);
  }
  return state;
}

Sgd::Sgd(const std::vector<NamedParameter>& parameters, const SgdOptions& options)
    : Optimizer(parameters,
                std::vector<std::string>(options.momentum != 0 ? 1 : 0, "momentum_buffer")),
      options_(options) {
  SetLearningRate(options.learning_rate);
  ExpectInRange("momentum", options.momentum);
  ExpectInRange("weight_decay", options.weight_decay);
}

void Sgd::SetLearningRate(double rate) {
  ExpectInRange("learning_rate", rate);
  options_.learning_rate = rate;
}

void Sgd::Apply(const Update& update) {
  Tensor direction = update.gradient;
  if (options_.weight_decay != 0)
    direction = math::Mapped(Function::kMulAdd, update.master, options_.weight_decay, direction);
  for (const Tensor& buffer : update.moments) {
    math::Map(buffer, Function::kMulAdd, buffer, options_.momentum, direction);
    direction = buffer;
  }
  math::Map(update.master, Function::kMulAdd, direction, -options_.learning_rate, update.master);
  if (update.weight.dtype() != DType::kF32)
    math::Map(update.weight, Function::kCopy, update.master);
}

AdamW::AdamW(const std::vector<NamedParameter>& parameters, const AdamWOptions& options)
    : Optimizer(parameters, {"exp_avg", "exp_avg_sq"}), options_(options) {
  SetLearningRate(options.learning_rate);
  ExpectInRange("beta1", options.beta1, 1);
  ExpectInRange("beta2", options.beta2, 1);
  ExpectInRange("epsilon", options.epsilon);
  ExpectInRange("weight_decay", options.weight_decay);
}

void AdamW::SetLearningRate(double rate) {
  ExpectInRange("learning_rate", rate);
  options_.learning_rate = rate;
}

void AdamW::Apply(const Update& update) {
  const auto& [rate, beta1, beta2, epsilon, weight_decay] = options_;
  const auto step = static_cast<double>(update.step);
  math::Launcher(math::Kernel::kAdamW, update.weight.shape())
      .Add({update.weight, update.master, update.moments[0], update.moments[1], update.gradient})
      .WithReals({1 - rate * weight_decay, 1 - beta1, 1 - beta2, rate / (1 - std::pow(beta1, step)),
                  1 / std::sqrt(1 - std::pow(beta2, step)), epsilon})
      .Run();
}

}  // namespace dtensor::nn
