#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "dtensor/dtensor/float8_scale.h"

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
    // Otherwise a gradient that was cast to float8 is cast back first.
    bool takes_float8 = false;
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
  static const std::shared_ptr<const DTensor>& ShardsOf(const DTensor& tensor) {
    return tensor.shards_;
  }
  static std::shared_ptr<const DTensor>& ShardsOf(DTensor& tensor) { return tensor.shards_; }
};

}  // namespace dtensor::autograd
