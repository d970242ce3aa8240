#include "dtensor/dtensor/ops/random.h"

#include <bit>
#include <unordered_map>

#include "absl/algorithm/container.h"
#include "dtensor/base/hash.h"
#include "dtensor/dtensor/internal/agreement.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/internal/replicas.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {

uint64_t ops::NextKey(World& world, RandomStream* stream) {
  if (stream == nullptr) stream = &DefaultRandomStream(world);
  const auto draw = [&] { return Hasher().Add(stream->seed).Add(stream->draws++).value(); };
  autograd::Tape* tape = autograd::Tape::Current();
  return tape != nullptr ? tape->Key(draw) : draw();
}

namespace {

// Streams that have come apart stay so. Comparing them at a layout's first draw, its second, its
// fourth and so on therefore finds it, and costs a long run nothing.
void CompareKeys(World& world, const BoundLayout& bound, uint64_t key) {
  const DeviceMesh& mesh = bound.layout().mesh();
  const uint32_t axes = ops::RepeatsShards(bound) ? ~0u : ops::ReplicatedAxes(bound.layout());
  if (axes == 0 || !mesh.Contains(world.rank())) return;
  struct DrawCounts : std::unordered_map<uint64_t, uint64_t> {};
  const uint64_t replicas = Hasher().Add(mesh.ranks()).Add(mesh.shape()).Add(axes).value();
  if (!std::has_single_bit(++world.Cache<DrawCounts>()[replicas])) return;
  // Addends may differ, as the keys of different shards may.
  std::vector<Placement> placements(mesh.ndim(), Partial{});
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if ((axes >> axis & 1) != 0) placements[axis] = Replicate{};
  }
  const DTensor keys = OrThrow(DTensor::FromLocal(world, Tensor::Full({}, key, DType::kI64),
                                                  OrThrow(Layout::Create(mesh, placements)), {}));
  if (CheckReplicas(keys).ok()) return;
  OrThrow(world.status());
  ops::Fail("ranks that hold the same elements of ", bound.layout().ToString(),
            " have different random streams; give them one seed, and draw from another "
            "RandomStream where they should differ");
}

// With a stream of its own, a rank may fill at a time of its own, as it does a new parameter.
uint64_t KeyToFill(const DTensor& tensor, RandomStream* stream) {
  const uint64_t key = ops::NextKey(tensor.world(), stream);
  if (stream == nullptr) CompareKeys(tensor.world(), tensor.bound_layout(), key);
  return key;
}

// This rank's part of a tensor of values from 0 up to 1.
Tensor DrawUniform(World& world, const BoundLayout& layout, uint64_t key) {
  const DTensor values =
      OrThrow(DTensor::Empty(world, layout.shape(), DType::kF32, layout.layout()));
  const Dims strides = ContiguousStrides(layout.shape());
  for (const Piece& piece : values.Pieces()) {
    math::Launcher(math::Kernel::kUniform, piece.box.sizes)
        .Add(values.LocalView(piece))
        .AddCounter(absl::c_inner_product(piece.box.offsets, strides, int64_t{0}), strides)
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
  const Tensor values = DrawUniform(world, tensor.bound_layout(), KeyToFill(tensor, stream));
  math::Map(tensor.local(), math::Function::kMulAdd, values.To(tensor.local().device()), high - low,
            low);
  tensor.local().MarkWritten();
}

void FillNormal(const DTensor& tensor, double mean, double deviation, RandomStream* stream) {
  const OperationScope scope("FillNormal");
  ExpectFillable(tensor);
  World& world = tensor.world();
  const ops::RankThreads threads(world);
  const uint64_t key = KeyToFill(tensor, stream);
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
  const uint64_t key = ops::NextKey(world, stream);
  CompareKeys(world, layout, key);
  const Tensor values = DrawUniform(world, layout, key);
  const Tensor is_kept = Tensor::Empty(values.shape(), DType::kBool, world.allocator());
  math::Map(is_kept, math::Function::kLessEqual, probability, values);
  return ops::Elementwise("Dropout", math::Function::kScaleWhere,
                          {autograd::Access::Make(world, layout, is_kept), x,
                           probability < 1 ? 1 / (1 - probability) : 0});
}

}  // namespace dtensor
