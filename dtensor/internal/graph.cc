#include "dtensor/dtensor/internal/graph.h"

#include <algorithm>
#include <atomic>

#include "dtensor/dtensor/internal/cause.h"

namespace dtensor {
namespace {

thread_local bool is_recording = true;
// For the whole process, since a graph may be built on several threads in turn.
std::atomic<uint64_t> last_sequence = 0;

using SharedAssumption = std::shared_ptr<const autograd::AssumedReplicas>;

SharedAssumption Joined(const SharedAssumption& first, const SharedAssumption& second) {
  if (first == nullptr) return second;
  if ((second->axes & ~first->axes) == 0 || !first->mesh.SameArrangement(second->mesh))
    return first;
  return std::make_shared<const autograd::AssumedReplicas>(first->mesh, first->axes | second->axes);
}

}  // namespace

NoGradScope::NoGradScope() : was_recording_(std::exchange(is_recording, false)) {}
NoGradScope::~NoGradScope() { is_recording = was_recording_; }

DTensor DTensor::RequireGrad() const {
  if (requires_grad()) return *this;
  if (!IsFloating(dtype()))
    ThrowInvalid("only floats have gradients, and this tensor is ", dtensor::ToString(dtype()));
  if (has_scale()) ThrowInvalid("a float8 tensor can't be a leaf; cast one that is");
  DTensor leaf = Detach();
  leaf.edge_.node = std::make_shared<autograd::Node>();
  leaf.edge_.node->world = world_;
  leaf.edge_.node->outputs.push_back({autograd::WithoutPartials(bound_), dtype()});
  return leaf;
}

std::optional<DTensor> DTensor::grad() const {
  if (!requires_grad()) return std::nullopt;
  if (edge_.node->is_held_back)
    ThrowInvalid("this gradient is not whole until AccumulateGradients has returned");
  edge_.node->is_gradient_exposed = true;
  return edge_.node->gradient;
}

void DTensor::SetGrad(const std::optional<DTensor>& gradient) const {
  if (!requires_grad() || !edge_.node->is_leaf())
    ThrowInvalid("only a tensor made by RequireGrad keeps a gradient");
  if (edge_.node->is_held_back)
    ThrowInvalid("this gradient is still being summed; clear it outside AccumulateGradients");
  const autograd::Node::Slot& slot = edge_.node->outputs[0];
  if (gradient && (gradient->bound_ != slot.layout || gradient->dtype() != slot.dtype)) {
    ThrowInvalid("the gradient must be ", TypeToString(slot.dtype, shape()), " on ",
                 slot.layout.layout().ToString());
  }
  edge_.node->gradient = gradient ? std::optional(gradient->Detach()) : std::nullopt;
  edge_.node->wide_gradient = {};
  edge_.node->is_summed_by_hand = false;
}

namespace autograd {

// A long chain would overflow the stack if each node destroyed the next.
Node::~Node() {
  std::vector<std::shared_ptr<Node>> orphans;
  const auto adopt = [&](Node& node) {
    for (Edge& edge : node.inputs) {
      if (edge.node.use_count() == 1) orphans.push_back(std::move(edge.node));
      edge.node.reset();
    }
  };
  adopt(*this);
  while (!orphans.empty()) {
    const std::shared_ptr<Node> orphan = std::move(orphans.back());
    orphans.pop_back();
    adopt(*orphan);
  }
}

Tape*& Tape::Current() {
  static thread_local Tape* tape = nullptr;
  return tape;
}

bool& IsRecording() { return is_recording; }

bool IsRecorded(absl::Span<const DTensor> inputs) {
  return std::ranges::any_of(inputs, &DTensor::requires_grad) && is_recording;
}

Node* Record(absl::Span<const DTensor> inputs, absl::Span<DTensor> outputs,
             BackwardFunction backward, absl::Span<const BoundLayout> gradient_layouts) {
  PassOnGaps(inputs, outputs);
  if (!IsRecorded(inputs)) return nullptr;
  const auto node = std::make_shared<Node>();
  node->world = &inputs[0].world();
  node->operation = Cause::Current().operation;
  if (node->world->communicator().observer() != nullptr) node->module = Cause::Current().module;
  node->sequence = ++last_sequence;
  node->backward = std::move(backward);
  for (const DTensor& input : inputs) {
    const Edge& edge = node->inputs.emplace_back(Access::EdgeOf(input));
    if (edge.node != nullptr && edge.node->assumed_replicas != nullptr)
      node->assumed_replicas = Joined(node->assumed_replicas, edge.node->assumed_replicas);
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    node->outputs.push_back({gradient_layouts.empty() ? WithoutPartials(outputs[i].bound_layout())
                                                      : gradient_layouts[i],
                             outputs[i].original_dtype()});
    Edge& edge = Access::EdgeOf(outputs[i]);
    if (IsFloating(outputs[i].dtype())) edge = {node, i, edge.gap};
  }
  if (node.use_count() == 1) return nullptr;
  if (Tape* tape = Tape::Current()) {
    tape->AddNode(node);
    for (const DTensor& input : inputs) tape->AddRead(input);
  }
  return node.get();
}

void PassOnGaps(absl::Span<const DTensor> inputs, absl::Span<DTensor> outputs) {
  for (const DTensor& input : inputs) {
    const Gap gap = Access::EdgeOf(input).gap;
    if (gap == Gap::kNone || !is_recording) continue;
    for (DTensor& output : outputs) {
      if (IsFloating(output.dtype())) Access::EdgeOf(output).gap = gap;
    }
  }
}

bool IsWorthOverlapping(const World& world, const Layout& gradient_layout) {
  return world.options().overlap_bytes > 0 && gradient_layout.reduction().has_value();
}

void TakeFloat8Gradient(const DTensor& output) {
  if (const Edge& edge = Access::EdgeOf(output); edge.node != nullptr)
    edge.node->outputs[edge.output].takes_float8 = true;
}

BoundLayout WithoutPartials(const BoundLayout& layout) {
  if (!layout.layout().reduction()) return layout;
  MeshSpec spec = *layout.layout().mesh_spec();
  for (Placement& placement : spec.placements) {
    if (std::holds_alternative<Partial>(placement)) placement = Replicate{};
  }
  return OrThrow(BoundLayout::Create(OrThrow(Layout::Create(std::move(spec))), layout.shape()));
}

}  // namespace autograd
}  // namespace dtensor
