#include "dtensor/tensor/internal/math/math.h"
#include "dtensor/tensor/reduction.h"

namespace dtensor::math {
namespace {

// Longer folds are made in blocks, and then over the blocks. That gives a GPU enough tasks, and
// keeps rounding errors from growing with the length.
constexpr int64_t kRowBlock = 4096;
constexpr int64_t kStackBlock = 64;

Fold OfTotals(Fold fold) { return fold == Fold::kSumOfSquares ? Fold::kSum : fold; }

// Folds the next-to-last dim of `x`, which is 1 in `out`.
void FoldOnce(const Tensor& out, Fold fold, const Tensor& x, double divisor) {
  const bool is_stack = IsFloating(out.dtype()) && x.size(-1) > 1;
  // As of a token's two experts. A stack this low costs more to step through than to add.
  if (is_stack && x.size(-2) == 2 && fold == Fold::kSum && divisor == 1)
    return Map(out, Function::kAdd, x.Slice(-2, 0, 1), x.Slice(-2, 1, 2));
  const int along = is_stack ? 0 : -1;
  const Tensor totals = out.Transpose(along, -2), rows = x.Transpose(along, -2);
  if (IsFloating(out.dtype())) {
    Launcher launcher(is_stack ? Kernel::kFoldStack : Kernel::kFoldRow,
                      (is_stack ? totals : rows).shape());
    launcher.Add(totals).With(fold).WithReals({divisor});
    return (is_stack ? launcher.AddStack(rows) : launcher.Add(rows)).Run();
  }
  const auto [function, reduction] = fold == Fold::kSum ? std::pair(Function::kAdd, Reduction::kSum)
                                     : fold == Fold::kMax
                                         ? std::pair(Function::kMaximum, Reduction::kMax)
                                         : std::pair(Function::kMinimum, Reduction::kMin);
  Launcher(Kernel::kFoldIntegers, rows.shape())
      .Add({totals, rows})
      .With(function)
      .WithInteger(IdentityOf(reduction, out.dtype()).ToInteger())
      .Run();
}

Tensor Totals(DimsView shape, const Tensor& out) {
  return Tensor::Empty(shape, IsFloating(out.dtype()) ? DType::kF32 : out.dtype(), out.allocator());
}

// From [outer, length, inner] to [outer, 1, inner].
void FoldInBlocks(const Tensor& out, Fold fold, const Tensor& x, double divisor) {
  const int64_t outer = x.size(0), length = x.size(1), inner = x.size(2);
  const int64_t block = inner > 1 ? kStackBlock : kRowBlock;
  if (length <= 2 * block) return FoldOnce(out, fold, x, divisor);
  const int64_t blocks = length / block;
  const Tensor totals = Totals({outer, blocks + 1, inner}, out);
  FoldOnce(totals.Slice(1, 0, blocks).View({outer, blocks, 1, inner}), fold,
           x.Slice(1, 0, blocks * block).View({outer, blocks, block, inner}), 1);
  FoldOnce(totals.Slice(1, blocks, blocks + 1), fold, x.Slice(1, blocks * block, length), 1);
  FoldInBlocks(out, OfTotals(fold), totals, divisor);
}

}  // namespace

void Reduce(const Tensor& out, Fold fold, const Tensor& x, double divisor) {
  Shape target(x.ndim() - out.ndim(), 1);
  target.insert(target.end(), out.shape().begin(), out.shape().end());
  Shape shape = x.shape();
  Tensor rest = x;
  // Each pass folds the last run of dims that is left.
  do {
    size_t end = shape.size();
    while (end > 0 && shape[end - 1] == target[end - 1]) --end;
    size_t begin = end;
    while (begin > 0 && target[begin - 1] == 1) --begin;
    const DimsView dims = shape;
    const int64_t outer = NumElements(dims.first(begin)), inner = NumElements(dims.subspan(end));
    const Tensor runs =
        rest.ViewOrCopy({outer, NumElements(dims.subspan(begin, end - begin)), inner});
    std::fill(shape.begin() + begin, shape.begin() + end, 1);
    rest = shape == target ? out.View({outer, 1, inner}) : Totals({outer, 1, inner}, out);
    FoldInBlocks(rest, fold, runs, shape == target ? divisor : 1);
    fold = OfTotals(fold);
  } while (shape != target);
}

Tensor SumOfSquares(absl::Span<const Tensor> tensors, Allocator& allocator) {
  int64_t count = 0;
  for (const Tensor& x : tensors) count += (x.num_elements() + kRowBlock - 1) / kRowBlock;
  const Tensor totals = Tensor::Empty({count, 1}, DType::kF32, allocator);
  Batch batch;
  int64_t next = 0;
  const auto fold = [&](const Tensor& rows) {
    if (rows.num_elements() == 0) return;
    Launcher(Kernel::kFoldRow, rows.shape())
        .Add({totals.Slice(0, next, next + rows.size(0)), rows})
        .With(Fold::kSumOfSquares)
        .WithReals({1})
        .RunIn(batch);
    next += rows.size(0);
  };
  for (const Tensor& x : tensors) {
    const Tensor flat = x.ViewOrCopy({x.num_elements()});
    const int64_t blocks = flat.size(0) / kRowBlock, rest = flat.size(0) % kRowBlock;
    fold(flat.Slice(0, 0, blocks * kRowBlock).View({blocks, kRowBlock}));
    fold(flat.Slice(0, blocks * kRowBlock, flat.size(0)).View({1, rest}));
  }
  batch.Run();
  Tensor total = Tensor::Empty({}, DType::kF32, allocator);
  Reduce(total, Fold::kSum, totals);
  return total;
}

Tensor SumToShape(const Tensor& x, DimsView shape, DType dtype) {
  if (NumElements(shape) == x.num_elements() && x.num_elements() > 0)
    return Cast(x.ViewOrCopy(shape), dtype);
  Tensor sum = Tensor::Empty(shape, dtype, x.allocator());
  Reduce(sum, Fold::kSum, x);
  return sum;
}

}  // namespace dtensor::math
