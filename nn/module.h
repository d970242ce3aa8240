#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/nn/parameter.h"

#pragma GCC visibility push(default)

namespace dtensor::nn {

// A module's inputs, or its outputs.
struct Values {
  Values(DTensor only) { positional.push_back(std::move(only)); }
  Values(std::initializer_list<DTensor> tensors) : positional(tensors) {}
  Values(std::vector<DTensor> tensors, std::map<std::string, DTensor, std::less<>> by_name)
      : positional(std::move(tensors)), named(std::move(by_name)) {}

  // These throw if there is no such tensor.
  const DTensor& operator[](int index) const;
  const DTensor& operator[](std::string_view name) const;
  std::optional<DTensor> Find(std::string_view name) const;

  std::vector<DTensor> positional;
  std::map<std::string, DTensor, std::less<>> named;
};

class Module;

// How a module refers to a child or a parameter of its own, even after that is replaced or tied.
template <typename T>
class Member {
 public:
  using Stored = std::conditional_t<std::is_same_v<T, Parameter>, Parameter, Module>;

  // An absent one, such as a bias that is turned off.
  Member() = default;
  explicit Member(const std::shared_ptr<Stored>& slot) : slot_(&slot) {}

  explicit operator bool() const { return slot_ != nullptr; }
  T& operator*() const { return static_cast<T&>(**slot_); }
  T* operator->() const { return &**this; }
  DTensor operator()(Values inputs) const { return (**this)(std::move(inputs)); }

 private:
  const std::shared_ptr<Stored>* slot_ = nullptr;
};

// A part of a model, written as if for one device. Methods throw Error.
class Module {
 public:
  using Hook = std::function<void(Values&)>;

  explicit Module(World& world) : world_(world) {}
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  // Runs the input hooks, Forward, and the output hooks.
  virtual Values Call(Values inputs);
  // The same, for its first output.
  DTensor operator()(Values inputs) { return Call(std::move(inputs))[0]; }
  void AddInputHook(Hook hook) { input_hooks_.push_back(std::move(hook)); }
  void AddOutputHook(Hook hook) { output_hooks_.push_back(std::move(hook)); }

  World& world() const { return world_; }
  // Dotted, from the outermost module, whose own is empty.
  const std::string& name() const { return name_; }
  // Its class: "Linear".
  std::string type_name() const;

  // The names below are dotted, and start under this module.

  // Itself first, named "".
  std::vector<std::pair<std::string, Module*>> Modules();
  Module& FindModule(std::string_view name);
  // Internal. Puts `child`, which is of a subclass of the old one's type, in its place, with its
  // hooks.
  void Replace(std::string_view name, std::shared_ptr<Module> child);
  // Internal. `cleanup` runs when a call ends, even by an exception, and must not throw.
  void AddCleanup(std::function<void()> cleanup) { cleanups_.push_back(std::move(cleanup)); }
  // Internal. Makes its calls gather the fully sharded parameters, all on one mesh, ahead of their
  // use.
  void GatherAhead();
  // A tied one is listed once, by its first name.
  std::vector<NamedParameter> Parameters();
  Parameter& FindParameter(std::string_view name) { return *SlotOf(name); }
  // Makes the parameter `name` the same as `other`, which has its shape.
  void Tie(std::string_view name, Parameter& other);

  // The parameters' own memory, for SaveStateDict and LoadStateDictInto.
  StateDict State();
  // Collective, for the whole world. Reads each rank's pieces of every parameter from a checkpoint,
  // without initialising them first.
  void Load(const std::string& path, const LoadOptions& options = {});

  // Runs each module that `pattern` names, as a ParallelPlan's does, in an ActivationCheckpoint.
  void CheckpointActivations(std::string_view pattern);
  // Internal. Those that a pattern names, of which there must be one.
  std::vector<std::pair<std::string, Module*>> ModulesMatching(std::string_view pattern);

  // These apply to everything inside it.
  void SetDType(DType dtype);
  void SetTraining(bool is_training);
  void ZeroGrad();
  bool is_training() const { return is_training_; }

 protected:
  virtual Values Forward(const Values& inputs) = 0;

  // Constructs T(world, arguments...). The name may have dots: "layers.0".
  template <typename T, typename... Arguments>
  Member<T> Add(std::string name, Arguments&&... arguments) {
    return Member<T>(
        Adopt(std::move(name), std::make_shared<T>(world_, std::forward<Arguments>(arguments)...)));
  }
  Member<Parameter> AddParameter(std::string name, DimsView shape, Initializer initializer);
  // One that another module has too.
  Member<Parameter> AddParameter(std::string name, Parameter& shared);

 private:
  friend class Sequential;
  template <typename T>
  using Slots = std::list<std::pair<std::string, std::shared_ptr<T>>>;

  Values CallWith(Values inputs, absl::FunctionRef<Values(const Values&)> forward,
                  bool runs_output_hooks = true);
  Values CallInCheckpoint(const Values& inputs);
  const std::shared_ptr<Module>& Adopt(std::string name, std::shared_ptr<Module> child);
  void CheckNewName(const std::string& name) const;
  std::shared_ptr<Parameter>& SlotOf(std::string_view name);

  World& world_;
  std::string name_;
  bool is_training_ = true;
  // Set if its calls are checkpointed. A graph may outlive the module.
  std::shared_ptr<Module*> checkpointed_;
  Slots<Module> children_;
  Slots<Parameter> parameters_;
  std::vector<Hook> input_hooks_;
  std::vector<Hook> output_hooks_;
  std::vector<std::function<void()>> cleanups_;
  std::shared_ptr<GatherOrder> gather_order_;
};

}  // namespace dtensor::nn

#pragma GCC visibility pop
