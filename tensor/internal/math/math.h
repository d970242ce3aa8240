#pragma once

#include "dtensor/tensor/internal/math/launcher.h"

// Maths on one rank's tensors, on their device, for operators. Inputs have any strides, and are
// broadcast. Floats are worked in f32 and rounded once. f64 is not supported.
namespace dtensor::math {

// `out` may be one of the inputs.
void Map(const Tensor& out, Function function, const Input& a, const Input& b = {},
         const Input& c = {});
// The same into a new tensor, of a's shape and dtype.
Tensor Mapped(Function function, const Tensor& a, const Input& b = {}, const Input& c = {});
// `g` times the derivative by input number `by`.
void MapGradient(const Tensor& out, Function function, int by, const Tensor& g, const Input& a,
                 const Input& b = {}, const Input& c = {});
// As Tensor::To, but with any strides in one pass, and on the rank's threads.
Tensor Cast(const Tensor& x, DType dtype);
// `rounded` was rounded from the f32 `wide`, which takes over the elements that have changed since.
void TakeOverChanges(const Tensor& wide, const Tensor& rounded);

// Folds the dims of `x` that are 1 or missing in `out`, and divides floats by `divisor`.
void Reduce(const Tensor& out, Fold fold, const Tensor& x, double divisor = 1);
// Of all their elements, as an f32 scalar from `allocator`. A GPU needs a few launches in all.
Tensor SumOfSquares(absl::Span<const Tensor> tensors, Allocator& allocator);
// Undoes a broadcast, for a gradient. It may return `x`.
Tensor SumToShape(const Tensor& x, DimsView shape, DType dtype);

// Adds each of `rows` to the row of the f32 `table` that its id names, counted from `first_id`, in
// the order of `rows`. `ids` is a column. Those outside the table are skipped.
void ScatterRows(const Tensor& table, const Tensor& ids, const Tensor& rows, int64_t first_id);

// As PyTorch's gather and scatter_add, along the last dim, of which `x` or `sums` has the indices
// from `first` out of `limit`. `sums` is f32 or i64.
void Gather(const Tensor& out, const Tensor& x, const Tensor& indices, int64_t first,
            int64_t limit);
void ScatterAdd(const Tensor& sums, const Tensor& indices, const Tensor& addends, int64_t first,
                int64_t limit);
// The i64 indices of the first `count` elements of each row, once it is sorted. Equal elements keep
// their order, and NaN is the largest.
Tensor SortedIndices(const Tensor& x, int64_t count, bool is_descending);

struct ProductOptions {
  // One value per column.
  Tensor bias = {};
  // Adds the product to what `out` holds.
  bool accumulates = false;
  // The shapes depend on the data, so generating code for them wouldn't pay.
  bool is_one_off = false;
};
// Matrices, or equal batches of them in 3-D. The inputs have one dtype, and sums are in f32. `out`
// has that dtype or f32, and its rows are contiguous.
void MatMul(const Tensor& out, const Tensor& a, const Tensor& b,
            const ProductOptions& options = {});

}  // namespace dtensor::math
