#pragma once

#include <optional>
#include <vector>

#include "dtensor/dtensor/ops/internal/held_gradients.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor::nn {

// What ForwardBackward does alike with a pipeline and without, so that both give the same numbers.
class MicrobatchPasses {
 public:
  // Make it outside the step's own AccumulateGradients.
  MicrobatchPasses(World& world, int count)
      : world_(world), has_more_after_(autograd::HeldGradients::Current() != nullptr) {
    while (std::ssize(seeds_) < count) seeds_.push_back(ops::NextKey(world, nullptr));
  }

  // Each microbatch has a random stream of its own, since only the last stage draws for the loss.
  template <typename Pass>
  auto Forward(int microbatch, Pass pass) {
    const ScopedValue stream(DefaultRandomStream(world_), {seeds_[microbatch]});
    return pass();
  }

  void PrepareBackward(int microbatch) const {
    if (microbatch + 1 == std::ssize(seeds_) && !has_more_after_)
      autograd::HeldGradients::Current()->ExpectLastPass();
  }

  DTensor AddLoss(DTensor loss) {
    if (NumElements(loss.shape()) != 1) {
      ThrowInvalid("ForwardBackward: the loss has shape ", ShapeToString(loss.shape()),
                   "; reduce it to one element");
    }
    const StrictScope lenient(StrictScope::Allow::kEverything);
    const DTensor term = Sum(Cast(loss.Detach(), DType::kF32));
    total_ = total_ ? *total_ + term : term;
    return loss;
  }

  DTensor TotalLoss() const { return ops::Reduced(total_.value()); }

 private:
  World& world_;
  const bool has_more_after_;
  std::vector<uint64_t> seeds_;
  std::optional<DTensor> total_;
};

}  // namespace dtensor::nn
