#include "dtensor/tensor/internal/math/float8.h"

#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::math {
namespace {

// cuBLASLt needs this of every float8 dim and stride.
constexpr int64_t kFloat8Alignment = 16;

// One float8 instruction sums this many terms, so fewer gain nothing for the precision they lose.
constexpr int64_t kTensorCoreTerms = 32;

int64_t Padded(int64_t size) { return CeilDiv(size, kFloat8Alignment) * kFloat8Alignment; }

// Row-major and aligned, with zeros beyond its end.
Tensor PaddedRows(const Tensor& x) {
  const Shape shape = {Padded(x.size(0)), Padded(x.size(1))};
  if (shape == x.shape() && x.is_contiguous() &&
      reinterpret_cast<uintptr_t>(x.bytes()) % kFloat8Alignment == 0)
    return x;
  Tensor padded = Tensor::Empty(shape, x.dtype(), x.allocator());
  if (shape != x.shape()) padded.Fill(0);
  padded.Slice(Box::Whole(x.shape())).CopyFrom(x);
  return padded;
}

// Every float8 value is exact in bf16.
Tensor Widened(const Tensor& x) {
  if (x.strides()[0] == 1 && x.strides()[1] > 1) return Widened(x.Transpose(0, 1)).Transpose(0, 1);
  Tensor wide = Tensor::Empty(x.shape(), DType::kBF16, x.allocator());
  Dequantize(wide, x, 1);
  return wide;
}

// Undefined if this GPU has no such product. It may be `out`.
Tensor ProductOnGpu(const Tensor& out, DType dtype, const Tensor& a, const Tensor& b,
                    const Gpu::Product& options) {
  const Tensor left = PaddedRows(a), right = PaddedRows(b.Transpose(0, 1));
  const Shape shape = {left.size(0), right.size(0)};
  const bool fits = out.shape() == shape && out.dtype() == dtype;
  const Tensor product = fits ? out : Tensor::Empty(shape, dtype, out.allocator());
  const auto alone = [](const Tensor& x) {
    return x.WithStrides({1, x.size(0), x.size(1)},
                         {x.num_elements(), x.strides()[0], x.strides()[1]});
  };
  if (!Gpu::Of(out.device())
           .Multiply(alone(product), alone(left), alone(right.Transpose(0, 1)), options))
    return {};
  return product.Slice(Box::Whole(out.shape()));
}

}  // namespace

Tensor ScaleOfAmax(const Tensor& amax, DType dtype, bool power_of_two) {
  Tensor scale = Tensor::Empty(amax.shape(), DType::kF32, amax.allocator());
  Launcher(Kernel::kScaleOfAmax, amax.shape())
      .Add({scale, amax})
      .WithInteger(power_of_two)
      .WithReals({dtype == DType::kE4M3 ? 448.0 : 57344.0})
      .Run();
  return scale;
}

Tensor Reciprocal(const Tensor& x) {
  Tensor out = Tensor::Empty(x.shape(), x.dtype(), x.allocator());
  Map(out, Function::kDiv, 1, x);
  return out;
}

void Quantize(const Tensor& out, const Tensor& x, const Input& scale) {
  Launcher(Kernel::kQuantize, out.shape()).Add({out, x, scale}).Run();
}

void Dequantize(const Tensor& out, const Tensor& payload, const Input& inverse_scale) {
  Launcher(Kernel::kDequantize, out.shape()).Add({out, payload, inverse_scale}).Run();
}

void ScaledMatMul(const Tensor& out, const ScaledMatrix& a, const ScaledMatrix& b,
                  const Tensor& bias, bool fast_accumulation) {
  if (out.num_elements() == 0) return;
  const Input added = bias.defined() ? Input(bias) : 0;
  if (a.payload.size(1) == 0) return Map(out, Function::kCopy, added);
  const Tensor of_rows = Reciprocal(a.scale), of_columns = Reciprocal(b.scale);
  Tensor sums;
  if (!out.device().is_cpu() && a.payload.size(1) >= kTensorCoreTerms) {
    // cuBLASLt applies one scale each itself. Its row scales need a newer GPU than float8 does.
    const bool is_direct =
        a.scale.num_elements() == 1 && b.scale.num_elements() == 1 && !bias.defined();
    sums = is_direct ? ProductOnGpu(out, out.dtype(), a.payload, b.payload,
                                    {/*accumulates=*/false, of_rows, of_columns, fast_accumulation})
                     : ProductOnGpu(out, DType::kF32, a.payload, b.payload,
                                    {.fast_accumulation = fast_accumulation});
    if (is_direct && sums.defined())
      return sums.bytes() == out.bytes() ? void() : out.CopyFrom(sums);
  }
  if (!sums.defined()) {
    sums =
        out.dtype() == DType::kF32 ? out : Tensor::Empty(out.shape(), DType::kF32, out.allocator());
    MatMul(sums, Widened(a.payload), Widened(b.payload));
  }
  Launcher(Kernel::kRescale, out.shape()).Add({out, sums, of_rows, of_columns, added}).Run();
}

}  // namespace dtensor::math
