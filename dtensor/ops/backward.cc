#include "dtensor/dtensor/ops/backward.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/internal/prefetcher.h"
#include "dtensor/dtensor/ops/internal/gradient_sums.h"
#include "dtensor/dtensor/ops/internal/held_gradients.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/operator.h"

namespace dtensor {
namespace autograd {
namespace {

// Each keeps its operator's input and output gradient in memory.
constexpr size_t kMostPostponed = 8;

DTensor Moved(DTensor tensor, const BoundLayout& layout) {
  if (tensor.bound_layout() == layout) return tensor;
  return OrThrow(tensor.Redistribute(layout.layout()));
}

Cause BackwardOf(const Node& node) { return {node.operation, node.module, /*is_backward=*/true}; }

void ExpectNotReplaced(const Edge& edge, uint64_t used_at) {
  const uint64_t replaced_at = edge.node->outputs[edge.output].replaced_at;
  if (replaced_at == 0 || used_at <= replaced_at) return;
  ThrowInvalid(
      "Backward: a copy of a tensor was used after AllReduceSumInPlace had "
      "overwritten it, and has the old gradient; use the one that was passed");
}

class Walk {
 public:
  using Roots = absl::InlinedVector<std::pair<Edge, DTensor>, 1>;

  void Run(Roots roots) {
    Discover(roots);
    for (auto& [root, gradient] : roots) Deliver(root, std::move(gradient), *root.node);
    for (Node* node : order_) Process(*node);
    for (auto& [from, to, postponed] : postponed_) CatchUp(postponed);
    leaves_.Finish();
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

  // A gradient that is computed while the next reduction among its ranks is under way.
  struct Postponed {
    const Edge* edge;
    std::function<DTensor()> compute;
    const Node* source;
  };

  struct Regathers {
    std::vector<std::weak_ptr<Regather>> in_order;
    Prefetcher prefetcher;
  };

  void Discover(const Roots& roots) {
    std::vector<Node*> unseen;
    for (const auto& [root, gradient] : roots) {
      ExpectNotReplaced(root, UINT64_MAX);
      if (inboxes_[root.node.get()].expected++ == 0) unseen.push_back(root.node.get());
    }
    while (!unseen.empty()) {
      Node* node = unseen.back();
      unseen.pop_back();
      if (node->is_leaf()) continue;
      if (!node->backward) {
        ThrowInvalid(
            "Backward has been through this ", node->operation,
            " already, and freed what it saved; add the losses up first, or compute it again");
      }
      order_.push_back(node);
      for (const Edge& edge : node->inputs) {
        if (edge.node == nullptr) continue;
        ExpectNotReplaced(edge, node->sequence);
        if (inboxes_[edge.node.get()].expected++ == 0) unseen.push_back(edge.node.get());
      }
    }
    std::ranges::sort(order_, std::greater(), &Node::sequence);
    for (const Node* node : order_) {
      for (const auto& regather : node->regathers)
        regathers_.Of(regather->shards.layout(), regather->to).in_order.push_back(regather);
    }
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
        Accumulate(alike->gradient, *gradient, /*is_last=*/inbox.expected == 1);
      } else {
        inbox.addends.push_back({edge.output, *std::move(gradient), &source});
      }
    }
    if (--inbox.expected > 0 || !edge.node->is_leaf()) return;
    HeldGradients* held = HeldGradients::Current();
    for (Addend& addend : std::exchange(inbox.addends, {})) {
      if (held == nullptr || !held->Hold(edge.node, addend.gradient))
        leaves_.Add(*edge.node, std::move(addend.gradient), BackwardOf(*addend.source));
    }
  }

  void Process(Node& node) {
    if (inboxes_[&node].expected > 0) CatchUpFor(node);
    Gradients gradients = GradientsOf(node);
    gradients.resize(node.inputs.size());
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i].node == nullptr) continue;
      Gradient gradient = std::exchange(gradients[i], {});
      if (gradient.later) {
        Postpone({&node.inputs[i], std::move(gradient.later), &node});
      } else {
        Deliver(node.inputs[i], std::move(gradient.value), node);
      }
    }
  }

  std::deque<Postponed>& PostponedAmong(const Layout& layout) {
    return postponed_.Of(layout, layout);
  }

  void Postpone(Postponed gradient) {
    std::deque<Postponed>& postponed = PostponedAmong(gradient.source->outputs[0].layout.layout());
    postponed.push_back(std::move(gradient));
    if (postponed.size() > kMostPostponed) CatchUp(postponed);
  }

  void Complete(Postponed& postponed) {
    const ScopedValue cause(Cause::Current(), BackwardOf(*postponed.source));
    DTensor gradient = std::exchange(postponed.compute, nullptr)();
    Deliver(*postponed.edge, std::move(gradient), *postponed.source);
  }

  void CatchUp(std::deque<Postponed>& postponed) {
    for (; !postponed.empty(); postponed.pop_front()) Complete(postponed.front());
  }

  void CatchUpFor(const Node& node) {
    for (auto& [from, to, postponed] : postponed_) {
      for (Postponed& gradient : postponed) {
        if (gradient.edge->node.get() == &node) Complete(gradient);
      }
      std::erase_if(postponed, [](const Postponed& gradient) { return !gradient.compute; });
    }
  }

  DTensor MovedWhileCatchingUp(DTensor gradient, const BoundLayout& layout) {
    if (!gradient.layout().reduction() || gradient.bound_layout() == layout)
      return Moved(std::move(gradient), layout);
    std::deque<Postponed>& postponed = PostponedAmong(gradient.layout());
    if (postponed.empty()) return Moved(std::move(gradient), layout);
    Pending<DTensor> moving = gradient.RedistributeAsync(layout.layout());
    CatchUp(postponed);
    return OrThrow(moving.Wait());
  }

  void GatherAgain(Regather& regather) {
    Regathers& all = regathers_.Of(regather.shards.layout(), regather.to);
    regather.gathered = all.prefetcher.Next(
        regather.shards.world(), [&](size_t position) -> std::optional<Prefetcher::Gather> {
          if (position == all.in_order.size()) return std::nullopt;
          const std::shared_ptr<Regather> upcoming = all.in_order[position].lock();
          return Prefetcher::Gather{upcoming->shards, upcoming->to, upcoming->name};
        });
  }

  Gradients GradientsOf(Node& node) {
    const BackwardFunction backward = std::exchange(node.backward, nullptr);
    const absl::InlinedVector<DTensor, 1> totals = TotalsOf(node);
    const ScopedValue cause(Cause::Current(), BackwardOf(node));
    const auto regathers = std::exchange(node.regathers, {});
    for (const auto& regather : regathers) GatherAgain(*regather);
    return totals.empty() ? Gradients() : backward(totals);
  }

  // Each output's whole gradient, in the layout that the node wants. Empty if none has come.
  absl::InlinedVector<DTensor, 1> TotalsOf(const Node& node) {
    auto addends = std::exchange(inboxes_[&node].addends, {});
    if (addends.empty()) return {};
    absl::InlinedVector<DTensor, 1> totals;
    for (int output = 0; output < std::ssize(node.outputs); ++output) {
      const Node::Slot& slot = node.outputs[output];
      auto left = std::ranges::count(addends, output, &Addend::output);
      for (Addend& addend : addends) {
        if (addend.output != output) continue;
        --left;
        const ScopedValue cause(Cause::Current(), BackwardOf(*addend.source));
        DTensor moved =
            MovedWhileCatchingUp(Rounded(std::move(addend.gradient), slot.dtype), slot.layout);
        if (moved.has_scale() && (!slot.takes_float8 || addends.size() > 1))
          moved = InHighPrecision(std::move(moved));
        std::ssize(totals) > output ? Accumulate(totals.back(), moved, /*is_last=*/left == 0)
                                    : totals.push_back(std::move(moved));
      }
      if (std::ssize(totals) > output) continue;
      totals.push_back(OrThrow(
          DTensor::Zeros(*node.world, slot.layout.shape(), slot.dtype, slot.layout.layout())));
    }
    return totals;
  }

  std::unordered_map<const Node*, Inbox> inboxes_;
  std::vector<Node*> order_;
  ByRanks<std::deque<Postponed>> postponed_;
  ByRanks<Regathers> regathers_;
  LeafSums leaves_;
};

const Edge& RootOf(const DTensor& output) {
  if (Access::EdgeOf(output).gap == Gap::kPipeline) {
    ThrowInvalid(
        "Backward: this tensor comes from a plain call of a model with a pp axis, which keeps no "
        "graph; train it with nn::ForwardBackward");
  }
  if (const Gap gap = Access::EdgeOf(output).gap; gap != Gap::kNone) {
    const bool is_full_tensor = gap == Gap::kFullTensor;
    ThrowInvalid("Backward: this tensor was computed from ",
                 is_full_tensor ? "FullTensor()" : "ConcatUnevenRows",
                 " of one that requires a gradient, and no gradient flows through that; use ",
                 is_full_tensor ? "Redistribute to Replicate" : "ConcatRows with sizes",
                 ", or Detach the input if it is meant as a constant");
  }
  if (output.requires_grad()) return Access::EdgeOf(output);
  ThrowInvalid(
      "Backward: this tensor depends on none that requires a gradient, or was made in a "
      "NoGradScope");
}

}  // namespace
}  // namespace autograd

void Backward(const DTensor& loss) {
  if (NumElements(loss.shape()) != 1) {
    ThrowInvalid("Backward: the loss has shape ", ShapeToString(loss.shape()),
                 "; reduce it to one element, or pass its gradient");
  }
  const autograd::Edge& root = autograd::RootOf(loss);
  const Layout& layout = root.node->outputs[root.output].layout.layout();
  Backward(loss,
           OrThrow(DTensor::Full(loss.world(), loss.shape(), 1, loss.original_dtype(), layout)));
}

void Backward(const DTensor& output, const DTensor& gradient) {
  Backward({&output, 1}, {&gradient, 1});
}

void Backward(absl::Span<const DTensor> outputs, absl::Span<const DTensor> gradients) {
  if (outputs.size() != gradients.size())
    ThrowInvalid("Backward: there are ", gradients.size(), " gradients for ", outputs.size(),
                 " outputs");
  if (outputs.empty()) return;
  World& world = outputs[0].world();
  autograd::Walk::Roots roots;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const DTensor &output = outputs[i], &gradient = gradients[i];
    const autograd::Edge& root = autograd::RootOf(output);
    if (gradient.shape() != output.shape() || gradient.dtype() != output.original_dtype() ||
        gradient.is_local() != output.is_local()) {
      ThrowInvalid("Backward: the gradient must be ",
                   output.is_local() ? "a local " : "a distributed ",
                   TypeToString(output.original_dtype(), output.shape()), ", as the output is");
    }
    roots.emplace_back(root, autograd::Access::Like(gradient, gradient.local().To(world.device())));
  }
  const NoGradScope no_grad;
  const ScopedValue<autograd::Tape*> no_tape(autograd::Tape::Current(), nullptr);
  const StrictScope lenient(StrictScope::Allow::kEverything);
  const ops::RankThreads threads(world);
  autograd::Walk().Run(std::move(roots));
}

void AccumulateGradients(absl::FunctionRef<void()> passes) {
  if (autograd::HeldGradients::Current() != nullptr) return passes();
  autograd::HeldGradients held;
  passes();
  held.Finish();
}

}  // namespace dtensor
