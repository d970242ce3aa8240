#include "dtensor/dtensor/ops/internal/held_gradients.h"

#include <algorithm>

#include "dtensor/dtensor/ops/internal/gradient_sums.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"

namespace dtensor::autograd {

HeldGradients::HeldGradients() { current_ = this; }

HeldGradients::~HeldGradients() {
  current_ = nullptr;
  for (const std::shared_ptr<Node>& leaf : leaves_) leaf->is_held_back = false;
}

bool HeldGradients::Hold(const std::shared_ptr<Node>& leaf, DTensor& gradient) {
  if (!leaf->may_be_held_back || gradient.bound_layout() == leaf->outputs[0].layout) return false;
  if (is_last_pass_ && !leaf->is_held_back) return false;
  gradient = InHighPrecision(std::move(gradient));
  if (!std::exchange(leaf->is_held_back, true)) leaves_.push_back(leaf);
  std::vector<DTensor>& sums = sums_[leaf.get()];
  auto sum = std::ranges::find(sums, gradient.bound_layout(), &DTensor::bound_layout);
  if (sum != sums.end()) {
    Accumulate(*sum, gradient, /*is_last=*/false);
  } else {
    // The caller's own gradient may have come this far, and may change before the end.
    if (!gradient.local().storage().is_unique())
      gradient = Access::Like(gradient, gradient.local().Clone(leaf->world->allocator()));
    sum = sums.insert(sum, std::move(gradient));
  }
  if (!is_last_pass_) return true;
  gradient = std::move(*sum);
  sums.erase(sum);
  return false;
}

void HeldGradients::Finish() {
  if (leaves_.empty()) return;
  const NoGradScope no_grad;
  const ops::RankThreads threads(*leaves_[0]->world);
  LeafSums totals;
  for (const std::shared_ptr<Node>& leaf : leaves_) {
    for (DTensor& sum : std::exchange(sums_[leaf.get()], {}))
      totals.Add(*leaf, std::move(sum), {.operation = "gradients", .is_backward = true});
  }
  totals.Finish();
}

}  // namespace dtensor::autograd
