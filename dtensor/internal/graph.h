#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "dtensor/dtensor/internal/float8_scale.h"

// The record that Backward walks. A gradient is a DTensor of its tensor's global shape and true
// value, in whichever layout is cheapest. So Redistribute needs no node: its result shares its
// source's, and the gradient moves once, straight to the layout that this node wants.
namespace dtensor::autograd {

// An input's gradient: none, its value, or a function that Backward calls when it suits. All ranks
// must choose alike.
struct Gradient {
  Gradient() = default;
  Gradient(DTensor given) : value(std::move(given)) {}

  static Gradient Later(std::function<DTensor()> compute) {
    Gradient gradient;
    gradient.later = std::move(compute);
    return gradient;
  }

  std::optional<DTensor> value;
  std::function<DTensor()> later;
};

// One for each input.
using Gradients = absl::InlinedVector<Gradient, 3>;
using BackwardFunction = std::function<Gradients(absl::Span<const DTensor> of_outputs)>;

// An input that was freed after the forward pass. Backward sets `gathered` before it runs the node.
struct Regather {
  DTensor shards;
  Layout to;
  // As Node::name.
  std::string name;
  std::optional<DTensor> gathered = std::nullopt;
};

// Says that a local tensor comes from a replica whose gradient ToLocal took to be the same on every
// rank along these axes, a bit for each.
struct AssumedReplicas {
  DeviceMesh mesh;
  uint32_t axes;
};

struct Node {
  // How it takes an output's gradient.
  struct Slot {
    BoundLayout layout;
    DType dtype;
    // Otherwise a gradient that was cast to float8 is cast back first.
    bool takes_float8 = false;
    // The sequence of the node that has overwritten it and taken its place, or 0.
    uint64_t replaced_at = 0;
  };

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  bool is_leaf() const { return inputs.empty(); }

  World* world = nullptr;
  std::string operation;
  std::string module;
  // Later nodes have higher ones, and run first, so all ranks communicate in one order.
  uint64_t sequence = 0;
  absl::InlinedVector<Edge, 3> inputs;
  absl::InlinedVector<Slot, 1> outputs;
  // It holds what was saved, and is dropped once it has run.
  BackwardFunction backward;
  std::vector<std::shared_ptr<Regather>> regathers;
  // Operators on local tensors pass it on.
  std::shared_ptr<const AssumedReplicas> assumed_replicas;

  // The rest is for leaves. A parameter's has a name that is the same on all ranks.
  std::string name;
  // The total.
  std::optional<DTensor> gradient;
  // What a 16-bit total is rounded from, once it has several addends.
  Tensor wide_gradient;
  // Whether grad() has handed the total out since it was rounded, so that it may have been changed.
  bool is_gradient_exposed = false;
  // Whether SumSharedGradients has summed the total over ranks.
  bool is_summed_by_hand = false;
  // Whether AccumulateGradients holds a part of the total back, and whether it may.
  bool is_held_back = false;
  bool may_be_held_back = true;
};

// Hears of what this thread records and draws, for activation checkpointing.
class Tape {
 public:
  // Null if there is none.
  static Tape*& Current();

  virtual void AddNode(const std::shared_ptr<Node>& node) = 0;
  virtual void AddRead(const DTensor& tensor) = 0;
  // The key of a random draw: `draw()`, or the one that this draw had the first time.
  virtual uint64_t Key(absl::FunctionRef<uint64_t()> draw) = 0;
  // Whether Backward is about to use what is being recorded.
  virtual bool is_recomputing() const = 0;

 protected:
  ~Tape() = default;
};

// Whether this thread is outside every NoGradScope.
bool& IsRecording();
// Whether an operator on `inputs` must be recorded.
bool IsRecorded(absl::Span<const DTensor> inputs);

// Makes the floats among `outputs` depend on `inputs`. Each takes its gradient in the layout of
// `gradient_layouts`, or by default in its own with no Partial. Returns null if nothing is
// recorded.
Node* Record(absl::Span<const DTensor> inputs, absl::Span<DTensor> outputs,
             BackwardFunction backward, absl::Span<const BoundLayout> gradient_layouts = {});

// For an operator that is not recorded: its results have the gaps of its inputs all the same.
void PassOnGaps(absl::Span<const DTensor> inputs, absl::Span<DTensor> outputs);

// Whether a node's other gradients had best be computed while this one is being reduced.
bool IsWorthOverlapping(const World& world, const Layout& gradient_layout);

// For an output that was just recorded.
void TakeFloat8Gradient(const DTensor& output);

inline constexpr std::string_view kSavedTensorHasChanged =
    "a tensor that its gradient needs has been written to since; Clone it before the write";

// With Replicate for each Partial.
BoundLayout WithoutPartials(const BoundLayout& layout);

// What operators need of a DTensor, and users don't.
struct Access {
  static DTensor Make(World& world, BoundLayout layout, Tensor local) {
    return DTensor(world, std::move(layout), std::move(local));
  }
  // In the world and layout of `model`.
  static DTensor Like(const DTensor& model, Tensor local) {
    return DTensor(*model.world_, model.bound_, std::move(local));
  }
  static DTensor Relabelled(DTensor tensor, BoundLayout layout) {
    tensor.bound_ = std::move(layout);
    return tensor;
  }
  static const Float8Scale& ScaleOf(const DTensor& tensor) { return *tensor.float8_; }
  static void SetScale(DTensor& tensor, Float8Scale scale) {
    tensor.float8_ = std::make_shared<const Float8Scale>(std::move(scale));
  }
  static std::pair<Handle, std::optional<DTensor>> Unpacked(Pending<DTensor> pending) {
    return {std::move(pending.handle_), std::move(pending.result_)};
  }
  static const Edge& EdgeOf(const DTensor& tensor) { return tensor.edge_; }
  static Edge& EdgeOf(DTensor& tensor) { return tensor.edge_; }
  static const auto& ShardsOf(const DTensor& tensor) { return tensor.shards_; }
  static std::shared_ptr<const DTensor>& ShardsOf(DTensor& tensor) { return tensor.shards_; }
};

// For a result with the values of `source`, whose gradient then goes straight to that.
inline void ShareGradient(const DTensor& source, DTensor& result) {
  const Edge& edge = Access::EdgeOf(source);
  if (!edge.is_empty() && IsRecording()) Access::EdgeOf(result) = edge;
}

// That of the parameter that `x` is, or was gathered from. Empty if there is none, or it is frozen.
inline std::string NameOf(const DTensor& x) {
  return x.requires_grad() ? Access::EdgeOf(x).node->name : std::string();
}

}  // namespace dtensor::autograd
