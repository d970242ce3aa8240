#include "dtensor/tensor/internal/math/blockwise_attention.h"

#include <algorithm>
#include <cmath>

namespace dtensor::math {
namespace {

// A block has the whole batch. The heads of a group are rows of one matrix, and the keys that no
// query of a block sees are skipped.
class QueryBlocks {
 public:
  struct Block {
    Range queries;
    Range keys;
  };

  explicit QueryBlocks(const AttentionInputs& inputs)
      : inputs_(inputs),
        allocator_(inputs.queries.allocator()),
        batch_(inputs.queries.size(0)),
        key_heads_(inputs.keys.size(1)),
        group_(inputs.queries.size(1) / key_heads_),
        length_(inputs.queries.size(2)),
        keys_(AsMatrices(inputs.keys)),
        values_(AsMatrices(inputs.values)) {}

  std::vector<Block> Blocks() const {
    constexpr int64_t kQueries = 1024, kAlignment = 16;
    std::vector<Block> blocks;
    for (int64_t first = 0; first < length_; first += kQueries) {
      Block block{{first, std::min(first + kQueries, length_)}, {keys_.size(1), 0}};
      for (int64_t batch = 0; batch < batch_; ++batch) {
        const Range* seen = inputs_.SeenBy(batch);
        block.keys = {std::min(block.keys.begin, seen[first].begin / kAlignment * kAlignment),
                      std::max(block.keys.end, seen[block.queries.end - 1].end)};
      }
      block.keys.begin = std::min(block.keys.begin, block.keys.end);
      blocks.push_back(block);
    }
    return blocks;
  }

  void Forward(const Block& block, const Tensor& out, const Tensor& log_sums,
               bool continues) const {
    const Tensor sums = ColumnOf(log_sums, block), part = PartOf(out, block);
    const Tensor earlier = continues ? sums.Clone() : Tensor();
    const Tensor weights =
        Weights(Rows(inputs_.queries, block), block, sums, continues ? Input(earlier) : -INFINITY);
    const Tensor found = Product(weights, Seen(values_, block), out.dtype()).View(part.shape());
    if (!continues) return part.CopyFrom(found);
    const Tensor is_first = Mapped(Function::kEqual, earlier, -INFINITY);
    const Tensor kept = Mapped(Function::kExp, Mapped(Function::kSub, earlier, sums));
    Map(kept, Function::kWhere, is_first, 0, kept);
    Map(part, Function::kMulAdd, part, kept, found);
  }

  void Backward(const Block& block, const AttentionGradients& gradients) const {
    const auto seen = [&](const Tensor& x) {
      return Seen(x.View({batch_ * key_heads_, x.size(2), x.size(3)}), block);
    };
    const Tensor queries = Rows(inputs_.queries, block), gradient = Rows(gradients.of_out, block);
    const Tensor weights = Weights(queries, block, {}, ColumnOf(gradients.log_sums, block));
    MatMul(seen(gradients.of_values), weights.Transpose(1, 2), gradient, {.accumulates = true});
    const Tensor of_weights = Product(gradient, Seen(values_, block).Transpose(1, 2), DType::kF32);
    const Shape shape = ShapeOfScores(block);
    const Tensor of_scores = weights.View(shape);
    Launcher(Kernel::kAttentionGradient, shape)
        .Add({of_scores, of_scores, of_weights.View(shape), ColumnOf(gradients.products, block)})
        .WithReals({inputs_.scale})
        .Run();
    MatMul(seen(gradients.of_keys), weights.Transpose(1, 2), queries, {.accumulates = true});
    const Tensor part = PartOf(gradients.of_queries, block);
    Map(part, Function::kAdd, part,
        Product(weights, Seen(keys_, block), DType::kF32).View(part.shape()));
  }

 private:
  // A cache is read where it lies, and interleaved heads are copied apart once.
  Tensor AsMatrices(const Tensor& x) const {
    const Tensor matrices = x.ViewOrCopy({batch_ * key_heads_, x.size(2), x.size(3)});
    return matrices.strides()[0] < matrices.strides()[1] ? matrices.Contiguous() : matrices;
  }

  static Tensor PartOf(const Tensor& x, const Block& block) {
    return x.Slice(2, block.queries.begin, block.queries.end);
  }
  Tensor ColumnOf(const Tensor& x, const Block& block) const {
    return PartOf(x.View({batch_, x.size(1), length_, 1}), block);
  }
  Tensor Rows(const Tensor& x, const Block& block) const {
    return PartOf(x, block).ViewOrCopy(
        {batch_ * key_heads_, group_ * block.queries.size(), x.size(3)});
  }
  static Tensor Seen(const Tensor& matrices, const Block& block) {
    return matrices.Slice(1, block.keys.begin, block.keys.end);
  }
  Shape ShapeOfScores(const Block& block) const {
    return {batch_, key_heads_ * group_, block.queries.size(), block.keys.size()};
  }

  Tensor Product(const Tensor& a, const Tensor& b, DType dtype) const {
    Tensor out = Tensor::Empty({a.size(0), a.size(1), b.size(2)}, dtype, allocator_);
    MatMul(out, a, b);
    return out;
  }

  // [2 * batch, 1, query, 1]: where each query's keys begin, and then where they end, among the
  // block's.
  Tensor EndsOf(const Block& block) const {
    const int64_t lists = std::ssize(inputs_.seen) / length_;
    std::vector<int32_t> ends;
    for (const auto end : {&Range::begin, &Range::end}) {
      for (int64_t batch = 0; batch < lists; ++batch) {
        for (int64_t query = block.queries.begin; query < block.queries.end; ++query)
          ends.push_back(
              static_cast<int32_t>(inputs_.SeenBy(batch)[query].*end - block.keys.begin));
      }
    }
    return Tensor::FromVector({2 * lists, 1, block.queries.size(), 1}, ends, allocator_);
  }

  // Without `log_sums` to write, `earlier` is over all the keys.
  Tensor Weights(const Tensor& queries, const Block& block, const Tensor& log_sums,
                 const Input& earlier) const {
    const Shape shape = ShapeOfScores(block);
    const Tensor scores = Product(queries, Seen(keys_, block).Transpose(1, 2), DType::kF32);
    Tensor weights = queries.dtype() == DType::kF32
                         ? scores
                         : Tensor::Empty(scores.shape(), queries.dtype(), allocator_);
    const Tensor ends = EndsOf(block);
    const Tensor bias = !inputs_.key_bias.defined()
                            ? Tensor()
                            : inputs_.key_bias.Slice(1, block.keys.begin, block.keys.end)
                                  .ViewOrCopy({batch_, 1, 1, block.keys.size()});
    Launcher(Kernel::kAttentionWeights, shape)
        .Add({weights.View(shape), scores.View(shape), bias.defined() ? Input(bias) : 0,
              ends.Slice(0, 0, ends.size(0) / 2), ends.Slice(0, ends.size(0) / 2, ends.size(0)),
              log_sums.defined() ? Input(log_sums) : 0, earlier})
        .WithInteger(log_sums.defined())
        .WithReals({inputs_.scale})
        .Run();
    return weights;
  }

  const AttentionInputs& inputs_;
  Allocator& allocator_;
  const int64_t batch_;
  const int64_t key_heads_;
  const int64_t group_;
  const int64_t length_;
  const Tensor keys_;
  const Tensor values_;
};

}  // namespace

void AttendByBlocks(const AttentionInputs& inputs, const Tensor& out, const Tensor& log_sums,
                    bool continues) {
  const QueryBlocks blocks(inputs);
  for (const QueryBlocks::Block& block : blocks.Blocks())
    blocks.Forward(block, out, log_sums, continues);
}

void AttendBackwardByBlocks(const AttentionInputs& inputs, const AttentionGradients& gradients) {
  const QueryBlocks blocks(inputs);
  for (const QueryBlocks::Block& block : blocks.Blocks()) blocks.Backward(block, gradients);
}

}  // namespace dtensor::math
