#include "dtensor/dtensor/ops/activation_checkpoint.h"

#include <algorithm>
#include <map>

#include "dtensor/base/hash.h"
#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"

namespace dtensor {
namespace autograd {
namespace {

// Both runs build a graph. The first one's nodes stay, and only borrow the backward functions of
// the second. So gradients take the same ways, in the same order, as without a checkpoint.
class Recomputation final : public Tape {
 public:
  Recomputation(TensorFunction function, std::vector<DTensor> inputs)
      : function_(std::move(function)),
        inputs_(std::move(inputs)),
        world_(inputs_[0].world()),
        module_(Cause::Current().module) {}

  static std::vector<DTensor> Start(const std::shared_ptr<Recomputation>& self) {
    std::vector<DTensor> outputs = self->Run(Tape::Current());
    self->operations_ = self->HashOfNodes();
    const std::vector<std::shared_ptr<Node>> nodes = std::exchange(self->nodes_, {});
    for (size_t i = 0; i < nodes.size(); ++i) {
      nodes[i]->regathers.clear();
      nodes[i]->backward = [self, i](absl::Span<const DTensor> gradients) {
        return self->TakeBackward(i)(gradients);
      };
    }
    self->WatchWhatOthersHold(outputs);
    return outputs;
  }

  void AddNode(const std::shared_ptr<Node>& node) override {
    nodes_.push_back(node);
    if (outer_ != nullptr) outer_->AddNode(node);
  }

  void AddRead(const DTensor& tensor) override {
    if (outer_ != nullptr) outer_->AddRead(tensor);
    if (is_second_run_ || Access::ShardsOf(tensor) != nullptr) return;
    read_.try_emplace(tensor.local().storage().block(), tensor.local().storage(), 0);
  }

  uint64_t Key(absl::FunctionRef<uint64_t()> draw) override {
    if (!is_second_run_) return keys_.emplace_back(outer_ != nullptr ? outer_->Key(draw) : draw());
    if (keys_taken_ == keys_.size()) Fail(kDidSomethingElse);
    return keys_[keys_taken_++];
  }

  bool is_recomputing() const override { return is_second_run_; }

 private:
  static constexpr std::string_view kDidSomethingElse =
      "its function did something else when Backward called it again; don't change a module "
      "between "
      "its call and Backward";

  std::vector<DTensor> Run(Tape* outer) {
    const ScopedValue<Tape*> enclosing(outer_, outer);
    const ScopedValue<Tape*> current(Tape::Current(), this);
    return function_(inputs_);
  }

  uint64_t HashOfNodes() const {
    Hasher hasher;
    for (const std::shared_ptr<Node>& node : nodes_) {
      hasher.AddBytes(node->operation);
      for (const Edge& edge : node->inputs) hasher.Add(edge.node != nullptr);
      for (const Node::Slot& slot : node->outputs) hasher.Add(slot.layout.shape()).Add(slot.dtype);
    }
    return hasher.value();
  }

  // What is still held elsewhere was not made by the function, which will read it again.
  void WatchWhatOthersHold(const std::vector<DTensor>& outputs) {
    for (const DTensor& output : outputs) read_.erase(output.local().storage().block());
    std::erase_if(read_,
                  [](const auto& entry) { return entry.second.first.block()->references == 1; });
    for (const DTensor& input : inputs_)
      read_.try_emplace(input.local().storage().block(), input.local().storage(), 0);
    for (auto& [block, read] : read_) read.second = read.first.version();
  }

  // Other ranks may not see the fault.
  [[noreturn]] void Fail(std::string_view why) const {
    throw Error(FailTogether(world_, inputs_[0].layout().ranks(),
                             InOperation(Invalid("ActivationCheckpoint: ", why))));
  }

  void RunAgain() {
    const ScopedValue cause(Cause::Current(), {.module = module_});
    const ScopedValue recording(IsRecording(), true);
    is_second_run_ = true;
    for (const auto& [block, read] : std::exchange(read_, {})) {
      if (read.first.version() != read.second) Fail(kSavedTensorHasChanged);
    }
    Run(nullptr);
    if (HashOfNodes() != operations_ || keys_taken_ != keys_.size()) Fail(kDidSomethingElse);
    for (const std::shared_ptr<Node>& node : std::exchange(nodes_, {})) {
      // A parameter is gathered once for both, so only a tensor from outside gets here.
      for (const auto& regather : std::exchange(node->regathers, {}))
        regather->gathered = OrThrow(regather->shards.Detach().Redistribute(regather->to));
      backwards_.push_back(std::exchange(node->backward, nullptr));
    }
    function_ = nullptr;
    inputs_.clear();
  }

  BackwardFunction TakeBackward(size_t index) {
    if (!is_second_run_) RunAgain();
    if (index >= backwards_.size()) ops::Fail("an earlier Backward has failed in this checkpoint");
    return std::exchange(backwards_[index], nullptr);
  }

  TensorFunction function_;
  std::vector<DTensor> inputs_;
  World& world_;
  const std::string module_;
  bool is_second_run_ = false;
  // Only during a run.
  Tape* outer_ = nullptr;
  std::vector<std::shared_ptr<Node>> nodes_;
  // From the first run: what it read, with each version, what it drew, and what it did.
  std::map<const void*, std::pair<Storage, uint32_t>> read_;
  std::vector<uint64_t> keys_;
  uint64_t operations_ = 0;
  // From the second.
  size_t keys_taken_ = 0;
  std::vector<BackwardFunction> backwards_;
};

}  // namespace
}  // namespace autograd

std::vector<DTensor> ActivationCheckpoint(TensorFunction function, std::vector<DTensor> inputs) {
  if (inputs.empty()) ThrowInvalid("ActivationCheckpoint: the function needs an input");
  if (!autograd::IsRecording()) return function(inputs);
  return autograd::Recomputation::Start(
      std::make_shared<autograd::Recomputation>(std::move(function), std::move(inputs)));
}

}  // namespace dtensor
