#include "dtensor/dtensor/ops/gradient_sums.h"

#include "dtensor/dtensor/ops/scaling.h"
#include "dtensor/tensor/math/math.h"
#include "dtensor/tensor/status_util.h"

namespace dtensor::autograd {
namespace {

// Leaves' gradients are reduced in batches of about this many bytes, which share their waits.
constexpr int64_t kBatchBytes = int64_t{32} << 20;

bool MayOverwrite(const Tensor& tensor) {
  return tensor.storage().is_unique() && tensor.is_contiguous();
}

// A leaf owns its gradient, which clipping and the like change in place.
void AddToLeaf(Node& leaf, DTensor gradient) {
  gradient = InHighPrecision(std::move(gradient));
  if (leaf.gradient) return Accumulate(*leaf.gradient, gradient);
  if (!MayOverwrite(gradient.local())) {
    gradient = Access::Make(*leaf.world, gradient.bound_layout(),
                            gradient.local().Clone(leaf.world->allocator()));
  }
  leaf.gradient = std::move(gradient);
}

}  // namespace

void Accumulate(DTensor& total, const DTensor& addend) {
  World& world = total.world();
  const Tensor sum = MayOverwrite(total.local()) ? total.local()
                     : MayOverwrite(addend.local())
                         ? addend.local()
                         : Tensor::Empty(total.local().shape(), total.dtype(), world.allocator());
  math::Map(sum, math::Function::kAdd, total.local(), addend.local());
  total = Access::Make(world, total.bound_layout(), sum);
}

DTensor InHighPrecision(DTensor gradient) {
  return gradient.has_scale() ? ops::Dequantized(gradient, gradient.original_dtype())
                              : std::move(gradient);
}

void LeafSums::Add(Node& leaf, DTensor gradient, const Cause& cause) {
  const BoundLayout& layout = leaf.outputs[0].layout;
  if (gradient.bound_layout() == layout) return AddToLeaf(leaf, std::move(gradient));
  Lane& lane = lanes_.Of(gradient.layout(), layout.layout());
  Batch& batch = lane.filling;
  batch.bytes += NumElements(gradient.shape()) * SizeOf(gradient.dtype());
  batch.cause = batch.leaves.empty() ? cause : Cause{.operation = "gradients", .is_backward = true};
  batch.gradients.push_back(std::move(gradient));
  batch.layouts.push_back(layout.layout());
  batch.leaves.push_back(&leaf);
  if (batch.bytes < kBatchBytes) return;
  lane.Start();
  if (leaf.world->options().overlap_bytes == 0) lane.Await();
}

void LeafSums::Finish() {
  for (auto& [from, to, lane] : lanes_) {
    lane.Await();
    Batch batch = std::exchange(lane.filling, {});
    const ScopedValue cause(Cause::Current(), batch.cause);
    std::vector<DTensor> moved = OrThrow(Redistribute(batch.gradients, batch.layouts));
    batch.gradients.clear();
    for (size_t i = 0; i < moved.size(); ++i) AddToLeaf(*batch.leaves[i], std::move(moved[i]));
  }
}

void LeafSums::Lane::Start() {
  Await();
  Batch batch = std::exchange(filling, {});
  const ScopedValue cause(Cause::Current(), batch.cause);
  moving.emplace(RedistributeAsync(batch.gradients, batch.layouts));
  moving_leaves = std::move(batch.leaves);
}

void LeafSums::Lane::Await() {
  if (!moving) return;
  std::vector<DTensor> moved = OrThrow(moving->Wait());
  moving.reset();
  for (size_t i = 0; i < moved.size(); ++i) AddToLeaf(*moving_leaves[i], std::move(moved[i]));
}

}  // namespace dtensor::autograd
