#include "dtensor/nn/muon.h"

#include <algorithm>
#include <cmath>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/text.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/option_checks.h"

namespace dtensor::nn {
namespace {

using math::Function;

// An owner takes about this many bytes of matrices at a time.
constexpr int64_t kBytesPerOwner = int64_t{64} << 20;

// The quintic of Jordan and others, which takes every singular value to near 1.
void Orthogonalize(const Tensor& matrices, int steps) {
  if (matrices.num_elements() == 0) return;
  constexpr double kFirst = 3.4445, kThird = -4.7750, kFifth = 2.0315, kLeastNorm = 1e-7;
  const int64_t rows = matrices.size(-2), columns = matrices.size(-1);
  const Tensor stack = matrices.View({matrices.num_elements() / (rows * columns), rows, columns});
  const Tensor wide = rows > columns ? stack.Transpose(1, 2) : stack;
  const auto new_like = [&](int64_t height, int64_t width, DType dtype) {
    return Tensor::Empty({wide.size(0), height, width}, dtype, matrices.allocator());
  };
  const Tensor norms = new_like(1, 1, DType::kF32);
  math::Reduce(norms, math::Fold::kSumOfSquares, stack);
  math::Map(norms, Function::kMaximum, math::Mapped(Function::kSqrt, norms), kLeastNorm);
  const Tensor x = math::Mapped(Function::kDiv, wide, norms);
  const Tensor gram = new_like(x.size(1), x.size(1), x.dtype());
  // The terms nearly cancel, so each sum is rounded only once.
  const Tensor square = new_like(x.size(1), x.size(1), DType::kF32);
  const Tensor product = new_like(x.size(1), x.size(2), DType::kF32);
  for (int step = 0; step < steps; ++step) {
    math::MatMul(gram, x, x.Transpose(1, 2));
    math::MatMul(square, gram, gram);
    math::Map(square, Function::kMul, square, kFifth);
    math::Map(gram, Function::kMulAdd, gram, kThird, square);
    math::MatMul(product, gram, x);
    math::Map(x, Function::kMulAdd, x, kFirst, product);
  }
  wide.CopyFrom(x);
}

// All the ranks share a stack, and those that hold an expert already keep it among themselves.
Layout OwnersOfStack(const Layout& layout) {
  MeshSpec spec{layout.mesh(), {}, Indices(layout.mesh().ndim())};
  spec.placements.assign(spec.order.size(), Shard{.split = SplitRule::kEven});
  if (const MeshSpec* own = layout.mesh_spec()) {
    spec.order = own->order;
    std::ranges::stable_partition(spec.order, [&](int axis) {
      const auto* shard = std::get_if<Shard>(&own->placements[axis]);
      return shard != nullptr && shard->dim == 0;
    });
  }
  return OrThrow(Layout::Create(std::move(spec)));
}

// Each matrix goes to the rank with the least work so far, the largest first.
std::vector<Layout> OwnersOf(const std::vector<DTensor>& directions) {
  std::vector<Layout> owners = VectorOf(directions, &DTensor::layout);
  const auto work_of = [&](int i) {
    const Shape& shape = directions[i].shape();
    return static_cast<double>(NumElements(shape)) *
           static_cast<double>(std::min(shape[0], shape[1]));
  };
  std::vector<int> order = Indices(directions.size());
  std::ranges::stable_sort(order, std::greater(), work_of);
  const std::vector<int>& ranks = directions[0].layout().ranks();
  if (ranks.size() == 1) return owners;
  std::vector<double> work(ranks.size());
  for (const int i : order) {
    if (directions[i].shape().size() > 2) {
      owners[i] = OwnersOfStack(owners[i]);
      continue;
    }
    const auto least = std::ranges::min_element(work);
    *least += work_of(i);
    owners[i] = OrThrow(Layout::Replicated({ranks[least - work.begin()]}));
  }
  return owners;
}

}  // namespace

Muon::Muon(const std::vector<NamedParameter>& parameters, const MuonOptions& options)
    : Optimizer(parameters, {"momentum_buffer"}, options.learning_rate), options_(options) {
  ExpectInRange("momentum", options.momentum, 1);
  ExpectInRange("weight_decay", options.weight_decay);
  ExpectInRange("newton_schulz_steps", options.newton_schulz_steps, 100);
  if (options.dtype != DType::kF32 && options.dtype != DType::kBF16)
    ThrowInvalid("Muon iterates in f32 or bf16, not ", ToString(options.dtype));
  for (const auto& [name, parameter] : parameters) {
    if (parameter->shape().size() < 2) {
      ThrowInvalid("Muon is for matrices, and ", Quoted(name), " has shape ",
                   ShapeToString(parameter->shape()), "; give it to AdamW");
    }
    if (parameter->manual_sharding != nullptr || parameter->shared_over)
      ThrowInvalid("Muon needs the whole of ", Quoted(name),
                   ", which is sharded by hand; give it a layout");
  }
}

void Muon::Apply(const Update& update) {
  const Tensor& buffer = update.moments[0];
  const Tensor fresh = Tensor::Empty(buffer.shape(), DType::kF32, buffer.allocator());
  math::Map(fresh, Function::kMul, update.gradient, 1 - options_.momentum);
  math::Map(buffer, Function::kMulAdd, buffer, options_.momentum, fresh);
  const Tensor direction = options_.dtype == DType::kF32
                               ? fresh
                               : Tensor::Empty(buffer.shape(), options_.dtype, buffer.allocator());
  options_.nesterov ? math::Map(direction, Function::kMulAdd, buffer, options_.momentum, fresh)
                    : math::Map(direction, Function::kCopy, buffer);
  const std::vector<int>& ranks = update.parameter.layout().ranks();
  Bucket& bucket = buckets_[ranks];
  bucket.waiting.push_back({autograd::Access::Like(update.parameter, direction), update.weight,
                            update.master, update.learning_rate});
  bucket.bytes += NumElements(update.parameter.shape()) * SizeOf(options_.dtype);
  if (bucket.bytes >= kBytesPerOwner * std::ssize(ranks)) Finish(std::exchange(bucket, {}).waiting);
}

void Muon::FinishStep() {
  for (const auto& [ranks, bucket] : std::exchange(buckets_, {})) Finish(bucket.waiting);
}

void Muon::Finish(const std::vector<Waiting>& waiting) const {
  if (waiting.empty()) return;
  const OperationScope scope("Muon");
  const std::vector<DTensor> directions = VectorOf(waiting, &Waiting::direction);
  const ops::RankThreads threads(directions[0].world());
  const std::vector<DTensor> owned = OrThrow(Redistribute(directions, OwnersOf(directions)));
  for (const DTensor& whole : owned) Orthogonalize(whole.local(), options_.newton_schulz_steps);
  const std::vector<DTensor> parts =
      OrThrow(Redistribute(owned, VectorOf(directions, &DTensor::layout)));
  for (size_t i = 0; i < waiting.size(); ++i) {
    const auto& [direction, weight, master, rate] = waiting[i];
    const auto rows = static_cast<double>(direction.shape().end()[-2]);
    const auto columns = static_cast<double>(direction.shape().back());
    const double factor = options_.matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                                 : std::sqrt(std::max(1.0, rows / columns));
    math::Map(master, Function::kMul, master, 1 - rate * options_.weight_decay);
    math::Map(master, Function::kMulAdd, parts[i].local(), -rate * factor, master);
    if (weight.dtype() != DType::kF32) math::Map(weight, Function::kCopy, master);
  }
}

}  // namespace dtensor::nn
