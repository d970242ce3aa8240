#include <algorithm>
#include <cmath>

#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor {
namespace ops {
namespace {

// Takes the queries a block at a time, so memory is linear in the length, and the keys that no
// query of a block sees are skipped. The heads of a group are rows of one matrix. Backward computes
// the weights again.
class LocalAttention {
 public:
  LocalAttention(const LocalCall& call, bool is_causal, double scale)
      : allocator_(call.world().allocator()),
        is_causal_(is_causal),
        scale_(scale),
        first_position_(call.global_shape(1).end()[-2] - call.global_shape(0).end()[-2] +
                        call.Offset(0, -2)),
        batch_(NumElements(DimsView(call.input_shape(0)).first(call.input_shape(0).size() - 3))),
        key_heads_(call.input(1).size(-3)),
        group_(call.global_shape(0).end()[-3] / call.global_shape(1).end()[-3]),
        queries_(ByGroup(call.input(0))),
        keys_(AsMatrices(call.input(1))),
        values_(AsMatrices(call.input(2))) {}

  Tensor Forward(DimsView shape) const {
    Tensor out = PositionsFirst(shape);
    for (const Block& block : Blocks()) {
      const Tensor weights = Weights(Rows(queries_, block), block);
      Store(out, block, Product(weights, Seen(values_, block), out.dtype()));
    }
    return out;
  }

  void Backward(LocalBackward& call) const {
    const DType dtype = queries_.dtype();
    const Tensor gradients = ByGroup(call.output_gradient());
    const Tensor of_queries = PositionsFirst(call.input_shape(0));
    const Tensor of_keys = Tensor::Zeros(keys_.shape(), DType::kF32, allocator_);
    const Tensor of_values = Tensor::Zeros(values_.shape(), DType::kF32, allocator_);
    for (const Block& block : Blocks()) {
      const Tensor queries = Rows(queries_, block), gradient = Rows(gradients, block);
      const Tensor weights = Weights(queries, block);
      math::MatMul(Seen(of_values, block), weights.Transpose(1, 2), gradient,
                   {.accumulates = true});
      const Tensor of_weights =
          Product(gradient, Seen(values_, block).Transpose(1, 2), DType::kF32);
      const Tensor& of_scores = weights;
      math::Launcher(math::Kernel::kSoftmaxGradient, weights.shape())
          .Add({of_scores, weights, of_weights})
          .WithReals({scale_})
          .Run();
      math::MatMul(Seen(of_keys, block), of_scores.Transpose(1, 2), queries, {.accumulates = true});
      Store(of_queries, block, Product(of_scores, Seen(keys_, block), dtype));
    }
    call.SetGradient(0, of_queries);
    call.SetGradient(1, math::Cast(of_keys, dtype).View(call.input_shape(1)));
    call.SetGradient(2, math::Cast(of_values, dtype).View(call.input_shape(2)));
  }

 private:
  // Either whole batches, or some key heads of one.
  struct Block {
    Range batches;
    Range key_heads;
    Range positions;
  };

  // On a CPU, a block's scores fit a core's cache, so they never go to memory.
  std::vector<Block> Blocks() const {
    constexpr int64_t kScoresPerThread = 1 << 17;
    const bool is_cpu = allocator_.device().is_cpu();
    const ThreadPool* pool = math::ThreadScope::Current();
    const int64_t length = queries_.size(3), positions = is_cpu ? 128 : 1024;
    const int64_t scores =
        std::max<int64_t>(group_ * std::min(length, positions) * keys_.size(1), 1);
    const int64_t heads = is_cpu ? std::max<int64_t>(kScoresPerThread / scores, 1) *
                                       (pool != nullptr ? pool->size() : 1)
                                 : batch_ * key_heads_;
    std::vector<Block> blocks;
    if (batch_ * key_heads_ == 0) return blocks;
    for (const Range batches : Parts(batch_, std::max<int64_t>(heads / key_heads_, 1))) {
      for (const Range key_heads : Parts(key_heads_, heads)) {
        for (const Range part : Parts(length, positions))
          blocks.push_back({batches, key_heads, part});
      }
    }
    return blocks;
  }

  static absl::InlinedVector<Range, 1> Parts(int64_t length, int64_t most) {
    absl::InlinedVector<Range, 1> parts;
    for (int64_t at = 0; at < length; at += most)
      parts.push_back({at, std::min(at + most, length)});
    return parts;
  }

  // As [batch, key head, head of the group, position, width].
  Tensor ByGroup(const Tensor& x) const {
    return x.ViewOrCopy({batch_, key_heads_, group_, x.size(-2), x.size(-1)});
  }

  // A cache is read where it lies, and interleaved heads are copied apart once.
  Tensor AsMatrices(const Tensor& x) const {
    const Tensor matrices = x.ViewOrCopy({batch_ * key_heads_, x.size(-2), x.size(-1)});
    return matrices.strides()[0] < matrices.strides()[1] ? matrices.Contiguous() : matrices;
  }

  static Tensor PartOf(const Tensor& by_group, const Block& block) {
    const auto& [batches, key_heads, positions] = block;
    return by_group.Slice(
        {{batches.begin, key_heads.begin, 0, positions.begin, 0},
         {batches.size(), key_heads.size(), by_group.size(2), positions.size(), by_group.size(4)}});
  }

  Tensor Rows(const Tensor& by_group, const Block& block) const {
    return PartOf(by_group, block)
        .ViewOrCopy({block.batches.size() * block.key_heads.size(), group_ * block.positions.size(),
                     by_group.size(4)});
  }

  Tensor Seen(const Tensor& matrices, const Block& block) const {
    return matrices.Slice({{block.batches.begin * key_heads_ + block.key_heads.begin, 0, 0},
                           {block.batches.size() * block.key_heads.size(),
                            is_causal_ ? first_position_ + block.positions.end : matrices.size(1),
                            matrices.size(2)}});
  }

  // Models join the heads of a position next, which is then free.
  Tensor PositionsFirst(DimsView shape) const {
    Shape stored(shape.begin(), shape.end());
    std::swap(stored.end()[-3], stored.end()[-2]);
    return Tensor::Empty(stored, queries_.dtype(), allocator_).Transpose(-3, -2);
  }

  void Store(const Tensor& out, const Block& block, const Tensor& rows) const {
    const Tensor part =
        PartOf(out.View({batch_, key_heads_, group_, out.size(-2), out.size(-1)}), block);
    part.CopyFrom(rows.View(part.shape()));
  }

  Tensor Product(const Tensor& a, const Tensor& b, DType dtype) const {
    Tensor out = Tensor::Empty({a.size(0), a.size(1), b.size(2)}, dtype, allocator_);
    math::MatMul(out, a, b);
    return out;
  }

  Tensor Weights(const Tensor& queries, const Block& block) const {
    const Tensor scores = Product(queries, Seen(keys_, block).Transpose(1, 2), DType::kF32);
    Tensor weights = queries.dtype() == DType::kF32
                         ? scores
                         : Tensor::Empty(scores.shape(), queries.dtype(), allocator_);
    const Shape shape = {scores.size(0) * group_, block.positions.size(), scores.size(2)};
    const Tensor rows = scores.View(shape);
    math::Launcher(math::Kernel::kSoftmax, shape)
        .Add({weights.View(shape), rows, rows})
        .AddCounter(is_causal_ ? first_position_ + block.positions.begin + 1 : shape[2],
                    {0, is_causal_ ? 1 : 0, 0})
        .WithReals({scale_})
        .Run();
    return weights;
  }

  Allocator& allocator_;
  const bool is_causal_;
  const double scale_;
  // Of this rank's first query, among the keys.
  const int64_t first_position_;
  const int64_t batch_;
  const int64_t key_heads_;
  const int64_t group_;
  const Tensor queries_;
  const Tensor keys_;
  const Tensor values_;
};

void CheckAttentionShapes(DimsView queries, DimsView keys, DimsView values, bool is_causal) {
  const size_t ndim = queries.size();
  if (ndim < 3 || keys.size() != ndim || values.size() != ndim ||
      queries.first(ndim - 3) != keys.first(ndim - 3) ||
      keys.first(ndim - 1) != values.first(ndim - 1)) {
    Fail("shapes ", ShapeToString(queries), ", ", ShapeToString(keys), " and ",
         ShapeToString(values),
         " aren't [..., head, position, head_dim] with equal batches, and a value for each key");
  }
  if (keys[ndim - 3] == 0 || queries[ndim - 3] == 0 || queries[ndim - 3] % keys[ndim - 3] != 0) {
    Fail(queries[ndim - 3], " query heads can't be shared evenly among ", keys[ndim - 3],
         " key heads");
  }
  if (is_causal && queries[ndim - 2] > keys[ndim - 2]) {
    Fail("there are ", queries[ndim - 2], " queries and only ", keys[ndim - 2],
         " keys, so some would see none");
  }
}

}  // namespace
}  // namespace ops

DTensor Attention(const DTensor& queries, const DTensor& keys, const DTensor& values,
                  const AttentionOptions& options) {
  const OperationScope scope("Attention");
  ops::ExpectFloat(queries);
  ops::ExpectSameDType(queries, keys);
  ops::ExpectSameDType(queries, values);
  const bool is_causal = options.causal;
  ops::CheckAttentionShapes(queries.shape(), keys.shape(), values.shape(), is_causal);
  const double scale =
      options.scale.value_or(1 / std::sqrt(std::max<double>(queries.shape().back(), 1)));
  if (!(scale > 0)) ops::Fail("the scale is ", scale, "; give a positive one");
  Shape shape = queries.shape();
  shape.back() = values.shape().back();
  return Apply({.name = "Attention",
                .rule = {.dims = "...htd,...hsd,...hse->...hte",
                         .whole = "sde",
                         .contiguous = "t",
                         .grouped = "h",
                         .shapes = {shape}},
                .forward =
                    [=](LocalForward& call) {
                      call.SetOutput(
                          0,
                          ops::LocalAttention(call, is_causal, scale).Forward(call.output_shape()));
                      for (int input = 0; input < 3; ++input) call.KeepInput(input);
                    },
                .backward =
                    [=](LocalBackward& call) {
                      ops::LocalAttention(call, is_causal, scale).Backward(call);
                    }},
               {queries, keys, values});
}

}  // namespace dtensor
