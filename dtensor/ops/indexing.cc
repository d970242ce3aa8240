// Gather, ScatterAdd, Sort and TopK, in which each rank may hold one run of the dim that is
// indexed.

#include <algorithm>

#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/ops/internal/id_check.h"
#include "dtensor/dtensor/ops/internal/signature.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

// A letter for each dim of `x`, and this one for `dim`.
std::string LettersWith(const DTensor& x, int dim, char letter) {
  std::string letters = Letters(static_cast<int>(x.shape().size()));
  letters[dim] = letter;
  return letters;
}

void CheckIndices(const DTensor& indices, const DTensor& x, int dim) {
  ExpectArithmetic(x);
  if (IsFloating(indices.dtype()) || indices.dtype() == DType::kBool)
    Fail("indices are integers, not ", ToString(indices.dtype()));
  Shape others = indices.shape();
  if (others.size() == x.shape().size()) others[dim] = x.shape()[dim];
  if (others != x.shape()) {
    Fail("shapes ", ShapeToString(x.shape()), " and ", ShapeToString(indices.shape()),
         " differ outside dim ", dim);
  }
  CheckIds(indices, x, IdKind::kIndex, x.shape()[dim]);
}

// In both operators, input 0 is indexed by input 1. `x` is that input, or its gradient.
void GatherAlong(const LocalCall& call, int dim, const Tensor& out, const Tensor& x) {
  math::Gather(out.Transpose(dim, -1), x.Transpose(dim, -1), call.input(1).Transpose(dim, -1),
               call.Offset(0, dim), call.global_shape(0)[dim]);
}

Tensor ScatteredAlong(const LocalCall& call, int dim, const math::Input& start,
                      const Tensor& addends) {
  const DType wide = IsFloating(addends.dtype()) ? DType::kF32 : DType::kI64;
  const Tensor sums = Tensor::Empty(call.input_shape(0), wide, call.world().allocator());
  math::Map(sums, math::Function::kCopy, start);
  math::ScatterAdd(sums.Transpose(dim, -1), call.input(1).Transpose(dim, -1),
                   addends.Transpose(dim, -1), call.Offset(0, dim), call.global_shape(0)[dim]);
  return math::Cast(sums, addends.dtype());
}

DTensor Gathered(const DTensor& x, int dim, const DTensor& indices) {
  const std::string taken = LettersWith(x, dim, 'Y');
  Operator op{.name = "Gather",
              .rule = {.dims = absl::StrCat(LettersWith(x, dim, 'X'), ",", taken, "->", taken),
                       // A bool has no Partial(sum).
                       .whole = x.dtype() == DType::kBool ? "X" : "",
                       .contiguous = "X",
                       .linear_in = {{0}}},
              .forward =
                  [=](LocalForward& call) {
                    GatherAlong(call, dim, call.NewOutput(), call.input(0));
                    call.KeepInput(1);
                  },
              .backward =
                  [=](LocalBackward& call) {
                    call.SetGradient(0, ScatteredAlong(call, dim, 0, call.output_gradient()));
                  }};
  return Apply(op, {x, indices});
}

Tensor Picked(const Tensor& rows, const Tensor& indices) {
  Tensor picked = Tensor::Empty(indices.shape(), rows.dtype(), indices.allocator());
  math::Gather(picked, rows, indices, 0, rows.size(-1));
  return picked;
}

// The global indices of the first `count` along `dim`, which they have last.
Tensor FirstIndices(const LocalCall& call, int dim, int64_t count, bool is_descending) {
  const Tensor rows = call.input(0).Transpose(dim, -1);
  Tensor own = math::SortedIndices(rows, std::min(count, rows.size(-1)), is_descending);
  std::vector<int> group = call.Group(0, {dim});
  if (group.size() == 1) return own;
  const auto run_of = [&](int rank) {
    const std::vector<Range> runs = call.Runs(0, dim, rank);
    return runs.empty() ? Range{} : runs[0];
  };
  // In the order of their indices, so that equal elements stay in theirs.
  std::ranges::stable_sort(group, {}, [&](int rank) { return run_of(rank).begin; });
  std::vector<int64_t> sizes;
  sizes.reserve(group.size());
  for (const int rank : group) sizes.push_back(std::min(count, run_of(rank).size()));
  const Tensor values = OrThrow(AllGather(call.world(), group, Picked(rows, own), -1, sizes));
  math::Map(own, math::Function::kAdd, own, call.Offset(0, dim));
  const Tensor indices = OrThrow(AllGather(call.world(), group, own, -1, sizes));
  return Picked(indices, math::SortedIndices(values, count, is_descending));
}

Sorted FirstOf(const DTensor& x, int dim, int64_t count, bool is_descending) {
  ExpectArithmetic(x);
  // Both operators need the values.
  const DTensor values = Reduced(x);
  Shape shape = x.shape();
  shape[dim] = count;
  const DTensor indices = Apply(
      {.name = "Sort",
       .rule = {.dims = absl::StrCat(LettersWith(x, dim, 'X'), "->", LettersWith(x, dim, '_')),
                .whole = count == x.shape()[dim] ? "X" : "",
                .contiguous = "X",
                .reduces_itself = true,
                .shapes = {shape}},
       .dtypes = {DType::kI64},
       .forward =
           [&](LocalForward& call) {
             call.SetOutput(0, FirstIndices(call, dim, count, is_descending).Transpose(dim, -1));
           }},
      {values.Detach()});
  return {Reduced(Gathered(values, dim, indices)), indices};
}

}  // namespace
}  // namespace ops

DTensor Gather(const DTensor& x, int dim, const DTensor& indices) {
  const OperationScope scope("Gather");
  dim = ops::DimOf(x, dim);
  ops::CheckIndices(indices, x, dim);
  return ops::Gathered(x, dim, indices);
}

DTensor ScatterAdd(const DTensor& x, int dim, const DTensor& indices, const DTensor& addends) {
  const OperationScope scope("ScatterAdd");
  dim = ops::DimOf(x, dim);
  ops::ExpectSameDType(x, addends);
  if (x.dtype() == DType::kBool) ops::Fail("it needs numbers, not bool; Cast the tensors");
  if (indices.shape() != addends.shape()) {
    ops::Fail("addends of shape ", ShapeToString(addends.shape()),
              " need an index each, not shape ", ShapeToString(indices.shape()));
  }
  ops::CheckIndices(indices, x, dim);
  const std::string sums = ops::LettersWith(x, dim, 'X'), terms = ops::LettersWith(x, dim, 'Y');
  return Apply({.name = "ScatterAdd",
                .rule = {.dims = absl::StrCat(sums, ",", terms, ",", terms, "->", sums),
                         .contiguous = "X",
                         .linear_in = {{2}},
                         .added = 0},
                .forward =
                    [=](LocalForward& call) {
                      call.SetOutput(0,
                                     ops::ScatteredAlong(call, dim, call.input(0), call.input(2)));
                      call.KeepInput(1);
                    },
                .backward =
                    [=](LocalBackward& call) {
                      call.SetGradient(0, call.output_gradient());
                      if (call.needs_gradient(2))
                        ops::GatherAlong(call, dim, call.NewGradient(2), call.output_gradient());
                    }},
               {x, indices, addends});
}

Sorted Sort(const DTensor& x, int dim, bool descending) {
  const OperationScope scope("Sort");
  dim = ops::DimOf(x, dim);
  return ops::FirstOf(x, dim, x.shape()[dim], descending);
}

Sorted TopK(const DTensor& x, int64_t k, int dim, bool largest) {
  const OperationScope scope("TopK");
  dim = ops::DimOf(x, dim);
  if (k < 0 || k > x.shape()[dim])
    ops::Fail("k is ", k, ", and dim ", dim, " has ", x.shape()[dim], " elements");
  return ops::FirstOf(x, dim, k, largest);
}

}  // namespace dtensor
