#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/dtensor/ops/sharding_rule.h"

// How every operator is made, the library's too: a rule, and functions of one rank's tensors.
namespace dtensor {

namespace ops {
struct Sharding;
class Application;
}  // namespace ops

#pragma GCC visibility push(default)

// One rank's part in a call, once the inputs have layouts that the rule allows.
class LocalCall {
 public:
  World& world() const { return world_; }
  // The local tensor, on the world's device, with any strides. Don't write to it.
  const Tensor& input(int index) const;
  // Internal. Undefined unless the input is float8.
  const Tensor& input_scale(int index) const { return slots_[index].scale; }
  const Shape& input_shape(int index) const;
  const Shape& global_shape(int input) const;
  // The global index of the local tensor's first element.
  int64_t Offset(int input, int dim) const;
  // The runs of global indices that the local tensor has along a dim, in rising order. The second
  // form is for another rank of the mesh.
  std::vector<Range> Runs(int input, int dim) const { return Runs(input, dim, world_.rank()); }
  std::vector<Range> Runs(int input, int dim, int rank) const;
  // The ranks that hold the parts of these dims, this one included.
  std::vector<int> Group(int input, absl::Span<const int> dims) const;
  bool needs_gradient(int input) const { return slots_[input].needs_gradient; }

 protected:
  friend class ops::Application;

  struct Slot {
    Tensor tensor;
    DType dtype;
    bool needs_gradient;
    Tensor scale = {};
  };

  LocalCall(World& world, const ops::Sharding& sharding) : world_(world), sharding_(sharding) {}

  World& world_;
  const ops::Sharding& sharding_;
  absl::InlinedVector<Slot, 3> slots_;
  absl::InlinedVector<Tensor, 3> results_;
  std::vector<Tensor> saved_;
};

// Its function sets every output.
class LocalForward : public LocalCall {
 public:
  const Shape& output_shape(int index = 0) const;
  // Contiguous, and not initialised.
  const Tensor& NewOutput(int index = 0);
  // It may be a view of an input.
  void SetOutput(int index, Tensor tensor) { results_.at(index) = std::move(tensor); }

  // The backward function gets only the inputs that are kept, and the tensors that are saved.
  void KeepInput(int index) { kept_.push_back(index); }
  void Save(Tensor tensor) { saved_.push_back(std::move(tensor)); }

 private:
  friend class ops::Application;
  using LocalCall::LocalCall;

  absl::InlinedVector<DType, 3> dtypes_;
  absl::InlinedVector<int, 3> kept_;
};

// Its function sets the gradient of each input that needs one, as if the local tensors were all
// there is. The parts that ranks find of a replicated input's gradient are added up later.
class LocalBackward : public LocalCall {
 public:
  // With any strides. Don't write to it.
  const Tensor& output_gradient(int index = 0) const { return output_gradients_[index].local(); }
  const Tensor& saved(int index) const { return saved_.at(index); }
  DType input_dtype(int index) const { return slots_[index].dtype; }

  // Contiguous, and not initialised.
  const Tensor& NewGradient(int input);
  void SetGradient(int input, Tensor tensor) { results_.at(input) = std::move(tensor); }

 private:
  friend class ops::Application;
  using LocalCall::LocalCall;

  absl::Span<const DTensor> output_gradients_;
};

struct Operator {
  // What it does with a float8 input's scales.
  enum class Scales : uint8_t { kRefuse, kPassOn, kRead };
  // For errors and traces.
  std::string_view name;
  ShardingRule rule;
  // Of each output. By default, the first input's.
  absl::InlinedVector<DType, 3> dtypes = {};
  std::function<void(LocalForward&)> forward;
  // It runs later, so it must own what it captures. Without it, Backward fails here.
  std::function<void(LocalBackward&)> backward = nullptr;
  // An input after the first, such as a weight, whose gradient Backward may ask for alone, in a
  // second call, while the first input's is being reduced. That call can't read this input.
  int late_input = -1;
  // Internal. With these the inputs stay as they are, and the rule gives only shapes.
  std::vector<Layout> output_layouts = {};
  // Internal.
  Scales scales = Scales::kRefuse;
};

// Collective. Brings the inputs into the cheapest layouts that the rule allows, and runs the
// operator. Ranks outside the mesh skip its functions. Throws Error.
DTensor Apply(const Operator& op, absl::Span<const DTensor> inputs);
std::vector<DTensor> ApplyForAllOutputs(const Operator& op, absl::Span<const DTensor> inputs);

// While it lives, an operator on this thread fails rather than redistribute an input. What the
// caller or a style asks for is not implicit, and nor is what Backward then has to move.
class StrictScope {
 public:
  enum class Allow : uint8_t {
    kNothing,
    // Such as cutting a replicated input, which moves no byte between ranks.
    kLocalChanges,
    kEverything,
  };

  explicit StrictScope(Allow allow = Allow::kNothing);
  StrictScope(const StrictScope&) = delete;
  StrictScope& operator=(const StrictScope&) = delete;
  ~StrictScope();

 private:
  const Allow outer_;
};

#pragma GCC visibility pop

}  // namespace dtensor
