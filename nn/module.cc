#include "dtensor/nn/module.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/base/text.h"
#include "dtensor/dtensor/ops/activation_checkpoint.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/flat_values.h"
#include "dtensor/nn/internal/gather_order.h"

namespace dtensor::nn {
namespace {

std::string Dotted(std::string_view outer, std::string_view inner) {
  return absl::StrCat(outer, outer.empty() || inner.empty() ? "" : ".", inner);
}

}  // namespace

const DTensor& Values::operator[](int index) const {
  if (index < 0 || index >= std::ssize(positional)) {
    ops::Fail("there is no positional tensor ", index, ", as there are ", positional.size());
  }
  return positional[index];
}

const DTensor& Values::operator[](std::string_view name) const {
  const auto found = named.find(name);
  if (found == named.end()) ops::Fail("there is no tensor named ", Quoted(name));
  return found->second;
}

std::optional<DTensor> Values::Find(std::string_view name) const {
  const auto found = named.find(name);
  return found != named.end() ? std::optional(found->second) : std::nullopt;
}

Values Module::Call(Values inputs) {
  if (checkpointed_ != nullptr) return CallInCheckpoint(inputs);
  return CallWith(std::move(inputs), [this](const Values& given) { return Forward(given); });
}

Values Module::CallInCheckpoint(const Values& inputs) {
  const auto output_names = std::make_shared<std::vector<std::string>>();
  const auto call = [weak = std::weak_ptr(checkpointed_), names = NamesOf(inputs),
                     output_names](const std::vector<DTensor>& tensors) {
    if (weak.expired())
      ThrowInvalid("Backward needs a checkpointed module that has been destroyed");
    Module& module = **weak.lock();
    const Values outputs = module.CallWith(
        Unflattened(tensors, names), [&](const Values& given) { return module.Forward(given); });
    *output_names = NamesOf(outputs);
    return Flattened(outputs);
  };
  const std::vector<DTensor> outputs = ActivationCheckpoint(call, Flattened(inputs));
  return Unflattened(outputs, *output_names);
}

Values Module::CallWith(Values inputs, absl::FunctionRef<Values(const Values&)> forward,
                        bool runs_output_hooks) {
  const ScopedValue inside(Cause::Current().module, name_);
  const GatherOrder::Pass pass(gather_order_);
  const absl::Cleanup clean_up = [this] {
    for (const auto& cleanup : cleanups_) cleanup();
  };
  for (const Hook& hook : input_hooks_) hook(inputs);
  Values outputs = forward(inputs);
  if (!runs_output_hooks) return outputs;
  for (const Hook& hook : output_hooks_) hook(outputs);
  return outputs;
}

std::string Module::type_name() const {
  const char* mangled = typeid(*this).name();
  const std::unique_ptr<char, void (*)(void*)> readable(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::string_view full = readable != nullptr ? readable.get() : mangled;
  return std::string(full.substr(full.rfind(':', full.find('<')) + 1));
}

std::vector<std::pair<std::string, Module*>> Module::Modules() {
  std::vector<std::pair<std::string, Module*>> modules = {{"", this}};
  for (const auto& [name, child] : children_) {
    for (const auto& [inner, module] : child->Modules())
      modules.emplace_back(Dotted(name, inner), module);
  }
  return modules;
}

std::vector<std::pair<std::string, Module*>> Module::ModulesMatching(std::string_view pattern) {
  const auto all = Modules();
  auto matches = all;
  const NamePattern glob = NamePattern::GlobOfParts(std::string(pattern));
  std::erase_if(matches, [&](const auto& module) { return !glob.Matches(module.first); });
  if (!matches.empty()) return matches;
  std::vector<std::string> names;
  for (const auto& [path, module] : absl::MakeSpan(all).subspan(1, 8)) names.push_back(path);
  ThrowInvalid("the pattern ", Quoted(pattern),
               " matches no module; * stays within one part of a name, and ** doesn't. Modules: ",
               absl::StrJoin(names, ", "), all.size() > 9 ? ", ..." : "");
}

void Module::CheckpointActivations(std::string_view pattern) {
  for (const auto& [name, module] : ModulesMatching(pattern)) {
    if (module->checkpointed_ == nullptr) module->checkpointed_ = std::make_shared<Module*>(module);
  }
}

Module& Module::FindModule(std::string_view name) {
  for (const auto& [path, module] : Modules()) {
    if (path == name) return *module;
  }
  ThrowInvalid(type_name(), " has no module named ", Quoted(name));
}

void Module::Replace(std::string_view name, std::shared_ptr<Module> child) {
  Module& old = FindModule(name);
  child->name_ = old.name_;
  child->is_training_ = old.is_training_;
  if (old.checkpointed_ != nullptr) child->CheckpointActivations("");
  child->input_hooks_ = old.input_hooks_;
  child->output_hooks_ = old.output_hooks_;
  child->cleanups_ = old.cleanups_;
  child->gather_order_ = old.gather_order_;
  for (const auto& [path, module] : Modules()) {
    for (auto& [own, slot] : module->children_) {
      if (slot.get() == &old) return slot.swap(child);
    }
  }
}

void Module::GatherAhead() {
  if (world_.options().overlap_bytes == 0) return;
  for (const auto& [name, parameter] : Parameters()) {
    if (!parameter->is_gathered()) continue;
    if (gather_order_ == nullptr) gather_order_ = std::make_shared<GatherOrder>();
    parameter->gather_order_ = gather_order_;
  }
}

std::vector<NamedParameter> Module::Parameters() {
  std::vector<NamedParameter> all;
  std::set<const Parameter*> seen;
  for (const auto& [path, module] : Modules()) {
    for (const auto& [name, parameter] : module->parameters_) {
      if (seen.insert(parameter.get()).second) all.push_back({Dotted(path, name), parameter});
    }
  }
  return all;
}

std::shared_ptr<Parameter>& Module::SlotOf(std::string_view name) {
  for (const auto& [path, module] : Modules()) {
    for (auto& [own, parameter] : module->parameters_) {
      if (Dotted(path, own) == name) return parameter;
    }
  }
  ThrowInvalid(type_name(), " has no parameter named ", Quoted(name));
}

void Module::Tie(std::string_view name, Parameter& other) {
  std::shared_ptr<Parameter>& slot = SlotOf(name);
  if (slot->shape() != other.shape()) {
    ThrowInvalid("can't tie ", Quoted(name), ", of shape ", ShapeToString(slot->shape()),
                 ", to shape ", ShapeToString(other.shape()));
  }
  // Whether the old one lives on may differ between ranks, so it must not be gathered ahead.
  if (slot.get() != &other) slot->gather_order_ = nullptr;
  slot = other.shared_from_this();
}

StateDict Module::State() {
  StateDict state;
  for (const auto& [name, parameter] : Parameters())
    state.emplace(name, parameter->value().Detach());
  return state;
}

void Module::Load(const std::string& path, const LoadOptions& options) {
  const std::vector<NamedParameter> parameters = Parameters();
  StateDict state;
  for (const auto& [name, parameter] : parameters) {
    state.emplace(name, parameter->exists() ? parameter->value().Detach() : parameter->Allocate());
  }
  OrThrow(LoadStateDictInto(world_, path, state, options));
  for (const auto& [name, parameter] : parameters) {
    if (!parameter->exists()) parameter->Adopt(state.at(name));
  }
}

void Module::SetDType(DType dtype) {
  for (const auto& [name, parameter] : Parameters()) parameter->SetDType(dtype);
}

void Module::SetTraining(bool is_training) {
  for (const auto& [name, module] : Modules()) module->is_training_ = is_training;
}

void Module::ZeroGrad() {
  for (const auto& [name, parameter] : Parameters()) parameter->ZeroGrad();
}

void Module::CheckNewName(const std::string& name) const {
  const auto is_taken = [&](const auto& slot) { return slot.first == name; };
  if (std::ranges::any_of(children_, is_taken) || std::ranges::any_of(parameters_, is_taken))
    ThrowInvalid(type_name(), " has a member named ", Quoted(name), " already");
  if (absl::StrContains("." + name + ".", ".."))
    ThrowInvalid("the name ", Quoted(name), " has an empty part");
}

const std::shared_ptr<Module>& Module::Adopt(std::string name, std::shared_ptr<Module> child) {
  CheckNewName(name);
  for (const auto& [inner, module] : child->Modules())
    module->name_ = Dotted(Dotted(name_, name), inner);
  return children_.emplace_back(std::move(name), std::move(child)).second;
}

Member<Parameter> Module::AddParameter(std::string name, DimsView shape, Initializer initializer) {
  return AddParameter(std::move(name),
                      *std::make_shared<Parameter>(world_, shape, std::move(initializer)));
}

Member<Parameter> Module::AddParameter(std::string name, Parameter& shared) {
  CheckNewName(name);
  return Member<Parameter>(
      parameters_.emplace_back(std::move(name), shared.shared_from_this()).second);
}

}  // namespace dtensor::nn
