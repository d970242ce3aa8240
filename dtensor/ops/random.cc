#include "dtensor/dtensor/ops/random.h"

#include "dtensor/dtensor/graph.h"
#include "dtensor/dtensor/ops/rank_threads.h"
#include "dtensor/dtensor/ops/support.h"
#include "dtensor/tensor/hash.h"

namespace dtensor {
namespace {

uint64_t NextKey(World& world, RandomStream* stream) {
  if (stream == nullptr) stream = &DefaultRandomStream(world);
  return Hasher().Add(stream->seed).Add(stream->draws++).value();
}

// This rank's part of a tensor of values from 0 up to 1.
Tensor DrawUniform(World& world, const BoundLayout& layout, uint64_t key) {
  const DTensor values =
      OrThrow(DTensor::Empty(world, layout.shape(), DType::kF32, layout.layout()));
  const Dims strides = ContiguousStrides(layout.shape());
  for (const Piece& piece : values.Pieces()) {
    int64_t first = 0;
    for (int dim = 0; dim < piece.box.ndim(); ++dim) first += piece.box.offsets[dim] * strides[dim];
    math::Launcher(math::Kernel::kUniform, piece.box.sizes)
        .Add(values.LocalView(piece))
        .AddCounter(first, strides)
        .WithInteger(static_cast<int64_t>(key))
        .Run();
  }
  return values.local();
}

void ExpectFillable(const DTensor& tensor) {
  ops::ExpectFloat(tensor);
  if (tensor.layout().reduction())
    ops::Fail("the tensor is Partial; fill a replicated one, and redistribute it");
  if (MayOverlapItself(tensor.local()))
    ops::Fail("the tensor's elements share memory; Clone it first");
}

}  // namespace

RandomStream& DefaultRandomStream(World& world) { return world.Cache<RandomStream>(); }

void FillUniform(const DTensor& tensor, double low, double high, RandomStream* stream) {
  const OperationScope scope("FillUniform");
  ExpectFillable(tensor);
  World& world = tensor.world();
  const ops::RankThreads threads(world);
  const Tensor values = DrawUniform(world, tensor.bound_layout(), NextKey(world, stream));
  math::Map(tensor.local(), math::Function::kMulAdd, values.To(tensor.local().device()), high - low,
            low);
  tensor.local().MarkWritten();
}

void FillNormal(const DTensor& tensor, double mean, double deviation, RandomStream* stream) {
  const OperationScope scope("FillNormal");
  ExpectFillable(tensor);
  World& world = tensor.world();
  const ops::RankThreads threads(world);
  const uint64_t key = NextKey(world, stream);
  const Tensor values = DrawUniform(world, tensor.bound_layout(), key);
  math::Map(values, math::Function::kNormal, values,
            DrawUniform(world, tensor.bound_layout(), Mix(key)), deviation);
  math::Map(tensor.local(), math::Function::kAdd, values.To(tensor.local().device()), mean);
  tensor.local().MarkWritten();
}

DTensor Dropout(const DTensor& x, double probability, RandomStream* stream) {
  const OperationScope scope("Dropout");
  ops::ExpectFloat(x);
  if (!(probability >= 0 && probability <= 1))
    ops::Fail("the probability is ", probability, "; give one from 0 to 1");
  if (probability == 0) return x;
  World& world = x.world();
  const ops::RankThreads threads(world);
  const BoundLayout layout = autograd::WithoutPartials(x.bound_layout());
  const Tensor values = DrawUniform(world, layout, NextKey(world, stream));
  const Tensor is_kept = Tensor::Empty(values.shape(), DType::kBool, world.allocator());
  math::Map(is_kept, math::Function::kLessEqual, probability, values);
  return ops::Elementwise("Dropout", math::Function::kScaleWhere,
                          {autograd::Access::Make(world, layout, is_kept), x,
                           probability < 1 ? 1 / (1 - probability) : 0});
}

}  // namespace dtensor
