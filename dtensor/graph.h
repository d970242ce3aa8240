#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "dtensor/dtensor/distributed_tensor.h"

// The record that Backward walks. A gradient is a DTensor of its tensor's global shape and true
// value, in whichever layout is cheapest. So Redistribute needs no node: its result shares its
// source's, and the gradient moves once, straight to the layout that this node wants.
namespace dtensor::autograd {

// One for each input; empty where there is none.
using Gradients = absl::InlinedVector<std::optional<DTensor>, 3>;
using BackwardFunction = std::function<Gradients(absl::Span<const DTensor> of_outputs)>;

struct Node {
  // How it takes an output's gradient.
  struct Slot {
    BoundLayout layout;
    DType dtype;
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
  // A leaf's total.
  std::optional<DTensor> gradient;
};

// Whether an operator on `inputs` must be recorded.
bool IsRecorded(absl::Span<const DTensor> inputs);

// Makes the floats among `outputs` depend on `inputs`. Each takes its gradient in the layout of
// `gradient_layouts`, or by default in its own with no Partial.
void Record(absl::Span<const DTensor> inputs, absl::Span<DTensor> outputs,
            BackwardFunction backward, absl::Span<const BoundLayout> gradient_layouts = {});

// With Replicate for each Partial.
BoundLayout WithoutPartials(const BoundLayout& layout);

// What operators need of a DTensor, and users don't.
struct Access {
  static DTensor Make(World& world, BoundLayout layout, Tensor local) {
    return DTensor(world, std::move(layout), std::move(local));
  }
  static DTensor Relabelled(DTensor tensor, BoundLayout layout) {
    tensor.bound_ = std::move(layout);
    return tensor;
  }
  static const Edge& EdgeOf(const DTensor& tensor) { return tensor.edge_; }
  static Edge& EdgeOf(DTensor& tensor) { return tensor.edge_; }
  static const std::shared_ptr<const DTensor>& ShardsOf(const DTensor& tensor) {
    return tensor.shards_;
  }
  static std::shared_ptr<const DTensor>& ShardsOf(DTensor& tensor) { return tensor.shards_; }
};

}  // namespace dtensor::autograd
