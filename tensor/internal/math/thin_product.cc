#include "dtensor/tensor/internal/math/thin_product.h"

#include "dtensor/tensor/internal/math/cpu_kernels.h"
#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor::math {
namespace {

// With more, a product is bound by arithmetic, unless it is over before oneDNN would have begun.
constexpr int64_t kMostRowsOfAnySize = 4;
constexpr int64_t kMostTinyProducts = 1 << 15;
constexpr int64_t kWeightsWorthAThread = 1 << 15;

ThinProduct::Matrices MatricesOf(const Tensor& x) {
  const int64_t* strides = x.strides().data() + x.ndim();
  const int64_t size = SizeOf(x.dtype());
  return {reinterpret_cast<int64_t>(x.bytes()), x.ndim() == 3 ? strides[-3] * size : 0,
          x.ndim() >= 2 ? strides[-2] * size : 0, strides[-1] * size,
          static_cast<Element>(x.dtype())};
}

}  // namespace

bool MultiplyIfThin(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                    bool accumulates) {
  const int64_t rows = a.shape().end()[-2], depth = a.shape().back(), columns = b.shape().back();
  const bool is_tiny =
      rows <= ThinProduct::kMostRows && rows * depth * columns <= kMostTinyProducts;
  const bool has_runs =
      b.strides().back() == 1 || (b.strides().end()[-2] == 1 && a.strides().back() == 1);
  if ((rows > kMostRowsOfAnySize && !is_tiny) || !has_runs || a.dtype() == DType::kF16)
    return false;

  const ThinProduct product{
      MatricesOf(out),
      MatricesOf(a),
      MatricesOf(b),
      bias.defined() ? MatricesOf(bias) : ThinProduct::Matrices{.element = Element::kCounter},
      rows,
      depth,
      columns,
      accumulates};
  const int64_t all_columns = (out.ndim() == 3 ? out.shape()[0] : 1) * columns;
  ThreadScope::Share(all_columns, all_columns * depth / kWeightsWorthAThread,
                     [&](Range own) { RunOnCpu(product, own.begin, own.end); });
  return true;
}

}  // namespace dtensor::math
