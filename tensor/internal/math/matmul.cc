#include "dtensor/tensor/internal/gpu.h"
#include "dtensor/tensor/internal/math/math.h"
#include "dtensor/tensor/internal/math/onednn.h"
#include "dtensor/tensor/internal/math/thin_product.h"

namespace dtensor::math {
namespace {

// As a batch of matrices whose rows or columns are contiguous and don't overlap, with the strides
// of dims of size 1 made up to match. That is what both libraries take.
Tensor AsBatch(const Tensor& x) {
  const int64_t count = x.ndim() == 3 ? x.size(0) : 1, rows = x.size(-2), columns = x.size(-1);
  int64_t row_stride = x.strides()[x.ndim() - 2], column_stride = x.strides()[x.ndim() - 1];
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns)) {
    column_stride = 1;
    if (rows == 1) row_stride = columns;
  } else if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows)) {
    row_stride = 1;
  } else {
    return AsBatch(x.Clone());
  }
  const int64_t span = column_stride == 1 ? rows * row_stride : columns * column_stride;
  if (count > 1 && x.strides()[0] < span) return AsBatch(x.Clone());
  return x.WithStrides({count, rows, columns},
                       {count > 1 ? x.strides()[0] : span, row_stride, column_stride});
}

// A transposed matrix stays so.
Tensor InF32(const Tensor& x) {
  if (x.strides().end()[-2] != 1) return Cast(x, DType::kF32);
  return Cast(x.Transpose(-1, -2), DType::kF32).Transpose(-1, -2);
}

// A launch for each term: slow, but it takes any shape.
void MultiplyByTerms(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulates) {
  const Tensor sums = Tensor::Empty(out.shape(), DType::kF32, out.allocator());
  Map(sums, Function::kCopy, accumulates ? Input(out) : 0);
  for (int64_t k = 0; k < a.size(2); ++k)
    Map(sums, Function::kMulAdd, a.Slice(2, k, k + 1), b.Slice(1, k, k + 1), sums);
  Map(out, Function::kCopy, sums);
}

void MultiplyOnGpu(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulates) {
  // A batch is one dim of a CUDA grid.
  constexpr int64_t kMostMatrices = 65535;
  for (int64_t begin = 0; begin < out.size(0); begin += kMostMatrices) {
    const int64_t end = std::min(begin + kMostMatrices, out.size(0));
    const Tensor result = out.Slice(0, begin, end);
    const Tensor left = a.Slice(0, begin, end), right = b.Slice(0, begin, end);
    if (!Gpu::Of(out.device()).Multiply(result, left, right, {accumulates}))
      MultiplyByTerms(result, left, right, accumulates);
  }
}

}  // namespace

void MatMul(const Tensor& out, const Tensor& a, const Tensor& b, const ProductOptions& options) {
  if (out.num_elements() == 0) return;
  const Tensor& bias = options.bias;
  const bool is_cpu = out.device().is_cpu();
  if (is_cpu && a.size(-1) != 0 && MultiplyIfThin(out, a, b, bias, options.accumulates)) return;
  if (a.size(-1) == 0 || (bias.defined() && (!is_cpu || IsBetterPacked(a, b)))) {
    Map(out, Function::kAdd, options.accumulates ? Input(out) : 0,
        bias.defined() ? Input(bias) : 0);
    if (a.size(-1) != 0) MatMul(out, a, b, {.accumulates = true});
    return;
  }
  if (!is_cpu) return MultiplyOnGpu(AsBatch(out), AsBatch(a), AsBatch(b), options.accumulates);
  if (MultiplyWithOneDnn(AsBatch(out), AsBatch(a), AsBatch(b), bias.Contiguous(),
                         options.accumulates, options.is_one_off))
    return;
  // This CPU has no arithmetic of that dtype.
  const Tensor wide = options.accumulates || out.dtype() == DType::kF32
                          ? Cast(out, DType::kF32)
                          : Tensor::Empty(out.shape(), DType::kF32);
  MatMul(
      wide, InF32(a), InF32(b),
      {bias.defined() ? Cast(bias, DType::kF32) : bias, options.accumulates, options.is_one_off});
  if (out.dtype() != DType::kF32) Map(out, Function::kCopy, wide);
}

}  // namespace dtensor::math
