#include "dtensor/dtensor/ops/backward.h"

#include <algorithm>
#include <unordered_map>

#include "dtensor/dtensor/cause.h"
#include "dtensor/dtensor/graph.h"
#include "dtensor/dtensor/ops/operator.h"
#include "dtensor/dtensor/ops/rank_threads.h"
#include "dtensor/dtensor/ops/scaling.h"
#include "dtensor/tensor/math/math.h"
#include "dtensor/tensor/status_util.h"

namespace dtensor {
namespace autograd {
namespace {

// Leaves' gradients are reduced in batches of about this many bytes, which share their waits.
constexpr int64_t kBatchBytes = int64_t{32} << 20;

bool MayOverwrite(const Tensor& tensor) {
  return tensor.storage().is_unique() && tensor.is_contiguous();
}

// Both have one layout.
void Accumulate(DTensor& total, const DTensor& addend) {
  World& world = total.world();
  const Tensor sum = MayOverwrite(total.local()) ? total.local()
                     : MayOverwrite(addend.local())
                         ? addend.local()
                         : Tensor::Empty(total.local().shape(), total.dtype(), world.allocator());
  math::Map(sum, math::Function::kAdd, total.local(), addend.local());
  total = Access::Make(world, total.bound_layout(), sum);
}

DTensor Moved(DTensor tensor, const BoundLayout& layout) {
  if (tensor.bound_layout() == layout) return tensor;
  return OrThrow(tensor.Redistribute(layout.layout()));
}

DTensor InHighPrecision(DTensor gradient) {
  return gradient.has_scale() ? ops::Dequantized(gradient, gradient.original_dtype())
                              : std::move(gradient);
}

Cause BackwardOf(const Node& node) { return {node.operation, node.module, /*is_backward=*/true}; }

class Walk {
 public:
  void Run(const Edge& root, DTensor gradient) {
    Discover(root.node.get());
    Deliver(root, std::move(gradient), *root.node);
    for (Node* node : order_) Process(*node);
    AwaitBatch();
    const ScopedValue cause(Cause::Current(), batch_.cause);
    std::vector<DTensor> moved = OrThrow(Redistribute(batch_.gradients, batch_.layouts));
    batch_.gradients.clear();
    AddToLeaves(batch_.leaves, std::move(moved));
  }

 private:
  // Addends of a gradient are summed where they are, by layout, and each sum then moves once. So
  // three column-wise layers on one input need one all-reduce.
  struct Addend {
    int output;
    DTensor gradient;
    const Node* source;
  };
  struct Inbox {
    int expected = 0;
    absl::InlinedVector<Addend, 1> addends;
  };

  struct Batch {
    std::vector<DTensor> gradients;
    std::vector<Layout> layouts;
    std::vector<Node*> leaves;
    int64_t bytes = 0;
    Cause cause;
  };

  void Discover(Node* root) {
    inboxes_[root].expected = 1;
    for (std::vector<Node*> unseen = {root}; !unseen.empty();) {
      Node* node = unseen.back();
      unseen.pop_back();
      if (node->is_leaf()) continue;
      if (!node->backward) {
        throw Error(Invalid(
            "Backward has been through this ", node->operation,
            " already, and freed what it saved; add the losses up first, or compute it again"));
      }
      order_.push_back(node);
      for (const Edge& edge : node->inputs) {
        if (edge.node != nullptr && inboxes_[edge.node.get()].expected++ == 0)
          unseen.push_back(edge.node.get());
      }
    }
    std::ranges::sort(order_, std::greater(), &Node::sequence);
  }

  void Deliver(const Edge& edge, std::optional<DTensor> gradient, const Node& source) {
    Inbox& inbox = inboxes_[edge.node.get()];
    if (gradient) {
      if (gradient->layout().reduction().value_or(Reduction::kSum) != Reduction::kSum) {
        gradient = Moved(*gradient, edge.node->outputs[edge.output].layout);
      }
      const auto alike = std::ranges::find_if(inbox.addends, [&](const Addend& addend) {
        return addend.output == edge.output && !addend.gradient.has_scale() &&
               !gradient->has_scale() && addend.gradient.bound_layout() == gradient->bound_layout();
      });
      if (alike != inbox.addends.end()) {
        Accumulate(alike->gradient, *gradient);
      } else {
        inbox.addends.push_back({edge.output, *std::move(gradient), &source});
      }
    }
    if (--inbox.expected > 0 || !edge.node->is_leaf()) return;
    for (Addend& addend : std::exchange(inbox.addends, {})) Settle(*edge.node, std::move(addend));
  }

  void Process(Node& node) {
    Gradients gradients = GradientsOf(node);
    gradients.resize(node.inputs.size());
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i].node != nullptr)
        Deliver(node.inputs[i], std::exchange(gradients[i], {}), node);
    }
  }

  Gradients GradientsOf(Node& node) {
    const BackwardFunction backward = std::exchange(node.backward, nullptr);
    auto addends = std::exchange(inboxes_[&node].addends, {});
    if (addends.empty()) return {};
    absl::InlinedVector<DTensor, 1> totals;
    for (int output = 0; output < std::ssize(node.outputs); ++output) {
      const Node::Slot& slot = node.outputs[output];
      for (Addend& addend : addends) {
        if (addend.output != output) continue;
        const ScopedValue cause(Cause::Current(), BackwardOf(*addend.source));
        DTensor moved = Moved(std::move(addend.gradient), slot.layout);
        if (moved.has_scale() && (!slot.takes_float8 || addends.size() > 1))
          moved = InHighPrecision(std::move(moved));
        std::ssize(totals) > output ? Accumulate(totals.back(), moved)
                                    : totals.push_back(std::move(moved));
      }
      if (std::ssize(totals) > output) continue;
      totals.push_back(OrThrow(
          DTensor::Zeros(*node.world, slot.layout.shape(), slot.dtype, slot.layout.layout())));
    }
    const ScopedValue cause(Cause::Current(), BackwardOf(node));
    return backward(totals);
  }

  void Settle(Node& leaf, Addend addend) {
    const DTensor& gradient = addend.gradient;
    const BoundLayout& layout = leaf.outputs[0].layout;
    if (gradient.bound_layout() == layout) return AddToLeaf(leaf, std::move(addend.gradient));
    // Only ranks that share all of a batch may make it together.
    if (!batch_.leaves.empty() &&
        (layout.layout().ranks() != batch_.layouts[0].ranks() ||
         gradient.layout().ranks() != batch_.gradients[0].layout().ranks())) {
      StartBatch();
    }
    batch_.bytes += NumElements(gradient.shape()) * SizeOf(gradient.dtype());
    batch_.cause = batch_.leaves.empty() ? BackwardOf(*addend.source)
                                         : Cause{.operation = "gradients", .is_backward = true};
    batch_.gradients.push_back(std::move(addend.gradient));
    batch_.layouts.push_back(layout.layout());
    batch_.leaves.push_back(&leaf);
    if (batch_.bytes >= kBatchBytes) StartBatch();
  }

  // It moves while the earlier layers' gradients are computed.
  void StartBatch() {
    AwaitBatch();
    Batch batch = std::exchange(batch_, {});
    const ScopedValue cause(Cause::Current(), batch.cause);
    moving_.emplace(RedistributeAsync(batch.gradients, batch.layouts));
    moving_leaves_ = std::move(batch.leaves);
  }

  void AwaitBatch() {
    if (!moving_) return;
    std::vector<DTensor> moved = OrThrow(moving_->Wait());
    moving_.reset();
    AddToLeaves(moving_leaves_, std::move(moved));
  }

  static void AddToLeaves(const std::vector<Node*>& leaves, std::vector<DTensor> gradients) {
    for (size_t i = 0; i < leaves.size(); ++i) AddToLeaf(*leaves[i], std::move(gradients[i]));
  }

  // A leaf owns its gradient, which clipping and the like change in place.
  static void AddToLeaf(Node& leaf, DTensor gradient) {
    gradient = InHighPrecision(std::move(gradient));
    if (leaf.gradient) return Accumulate(*leaf.gradient, gradient);
    if (!MayOverwrite(gradient.local())) {
      gradient = Access::Make(*leaf.world, gradient.bound_layout(),
                              gradient.local().Clone(leaf.world->allocator()));
    }
    leaf.gradient = std::move(gradient);
  }

  std::unordered_map<const Node*, Inbox> inboxes_;
  std::vector<Node*> order_;
  Batch batch_;
  std::optional<Pending<std::vector<DTensor>>> moving_;
  std::vector<Node*> moving_leaves_;
};

const Edge& RootOf(const DTensor& output) {
  if (output.requires_grad()) return Access::EdgeOf(output);
  throw Error(
      Invalid("Backward: this tensor depends on none that requires a gradient, or was made in a "
              "NoGradScope"));
}

}  // namespace
}  // namespace autograd

void Backward(const DTensor& loss) {
  if (NumElements(loss.shape()) != 1) {
    throw Error(Invalid("Backward: the loss has shape ", ShapeToString(loss.shape()),
                        "; reduce it to one element, or pass its gradient"));
  }
  const autograd::Edge& root = autograd::RootOf(loss);
  const Layout& layout = root.node->outputs[root.output].layout.layout();
  Backward(loss,
           OrThrow(DTensor::Full(loss.world(), loss.shape(), 1, loss.original_dtype(), layout)));
}

void Backward(const DTensor& output, const DTensor& gradient) {
  const autograd::Edge& root = autograd::RootOf(output);
  if (gradient.shape() != output.shape() || gradient.dtype() != output.original_dtype() ||
      gradient.is_local() != output.is_local()) {
    throw Error(Invalid("Backward: the gradient must be ",
                        output.is_local() ? "a local " : "a distributed ",
                        ToString(output.original_dtype()), "[", ShapeToString(output.shape()),
                        "], as the output is"));
  }
  World& world = output.world();
  const NoGradScope no_grad;
  const StrictScope lenient(StrictScope::Allow::kEverything);
  const ops::RankThreads threads(world);
  autograd::Walk().Run(root, autograd::Access::Make(world, gradient.bound_layout(),
                                                    gradient.local().To(world.device())));
}

}  // namespace dtensor
