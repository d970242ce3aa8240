#include "dtensor/dtensor/ops/internal/gradient_sums.h"

#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/tensor/internal/math/math.h"

namespace dtensor::autograd {
namespace {

// Leaves' gradients are reduced in batches of about this many bytes, which share their waits.
constexpr int64_t kBatchBytes = int64_t{32} << 20;

bool MayOverwrite(const Tensor& tensor) {
  return tensor.storage().is_unique() && tensor.is_contiguous();
}

Tensor MemoryForSum(const DTensor& a, const DTensor& b, DType dtype) {
  for (const DTensor* addend : {&a, &b}) {
    if (addend->dtype() == dtype && MayOverwrite(addend->local())) return addend->local();
  }
  return Tensor::Empty(a.local().shape(), dtype, a.world().allocator());
}

// In 16 bits, a total stops growing once it is a few hundred times its addends.
void AddInF32(Node& leaf, const DTensor& addend) {
  DTensor& total = leaf.gradient.value();
  Tensor& wide = leaf.wide_gradient;
  if (wide.defined()) {
    if (leaf.is_gradient_exposed) math::TakeOverChanges(wide, total.local());
    math::Map(wide, math::Function::kAdd, wide, addend.local());
  } else {
    wide = Tensor::Empty(total.local().shape(), DType::kF32, leaf.world->allocator());
    math::Map(wide, math::Function::kAdd, total.local(), addend.local());
  }
  total = Access::Like(total, MemoryForSum(total, addend, total.dtype()));
  math::Map(total.local(), math::Function::kCopy, wide);
  leaf.is_gradient_exposed = false;
}

// A leaf owns its gradient, which clipping and the like change in place.
void AddToLeaf(Node& leaf, DTensor gradient) {
  gradient = InHighPrecision(std::move(gradient));
  leaf.is_summed_by_hand = HoldsSumOverRanks(leaf);
  if (leaf.gradient && SizeOf(gradient.dtype()) < SizeOf(DType::kF32))
    return AddInF32(leaf, gradient);
  if (leaf.gradient) return Accumulate(*leaf.gradient, gradient, /*is_last=*/true);
  if (!MayOverwrite(gradient.local())) {
    gradient = Access::Like(gradient, gradient.local().Clone(leaf.world->allocator()));
  }
  leaf.gradient = std::move(gradient);
}

}  // namespace

void Accumulate(DTensor& total, const DTensor& addend, bool is_last) {
  const Tensor sum = MemoryForSum(total, addend, is_last ? addend.dtype() : DType::kF32);
  math::Map(sum, math::Function::kAdd, total.local(), addend.local());
  total = Access::Like(total, sum);
}

DTensor Rounded(DTensor total, DType dtype) {
  if (total.has_scale() || total.dtype() == dtype) return total;
  return Access::Like(total, math::Cast(total.local(), dtype));
}

bool HoldsSumOverRanks(const Node& leaf) {
  if (!leaf.is_summed_by_hand || leaf.gradient.value().local().num_elements() == 0) return false;
  const Tensor largest = Tensor::Empty({}, DType::kF32, leaf.world->allocator());
  math::Reduce(largest, math::Fold::kMagnitude, leaf.gradient->local().To(leaf.world->device()));
  return largest.At({}).ToDouble() != 0;
}

DTensor InHighPrecision(DTensor gradient) {
  return gradient.has_scale() ? ops::Dequantized(gradient, gradient.original_dtype())
                              : std::move(gradient);
}

void LeafSums::Add(Node& leaf, DTensor gradient, const Cause& cause) {
  const BoundLayout& layout = leaf.outputs[0].layout;
  gradient = Rounded(std::move(gradient), leaf.outputs[0].dtype);
  if (gradient.bound_layout() == layout) return AddToLeaf(leaf, std::move(gradient));
  Lane& lane = lanes_.Of(gradient.layout(), layout.layout());
  Batch& batch = lane.filling;
  batch.bytes += NumElements(gradient.shape()) * SizeOf(gradient.dtype());
  batch.cause = batch.leaves.empty() ? cause : Cause{.operation = "gradients", .is_backward = true};
  batch.gradients.push_back(std::move(gradient));
  batch.layouts.push_back(layout.layout());
  batch.leaves.push_back(&leaf);
  AppendName(batch.names, leaf.name);
  if (batch.bytes < kBatchBytes) return;
  lane.Start();
  if (leaf.world->options().overlap_bytes == 0) lane.Await();
}

void LeafSums::Finish() {
  for (auto& [from, to, lane] : lanes_) {
    lane.Await();
    Batch batch = std::exchange(lane.filling, {});
    batch.cause.subject = batch.names;
    const ScopedValue cause(Cause::Current(), batch.cause);
    std::vector<DTensor> moved = OrThrow(Redistribute(batch.gradients, batch.layouts));
    batch.gradients.clear();
    for (size_t i = 0; i < moved.size(); ++i) AddToLeaf(*batch.leaves[i], std::move(moved[i]));
  }
}

void LeafSums::Lane::Start() {
  Await();
  Batch batch = std::exchange(filling, {});
  batch.cause.subject = batch.names;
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
