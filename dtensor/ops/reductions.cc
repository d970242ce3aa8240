#include <algorithm>
#include <cmath>

#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/ops/internal/signature.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

using math::Fold;
using math::Function;

struct ReducedDims {
  ReducedDims(const DTensor& x, const DimList& list, bool keep_dims) {
    ExpectArithmetic(x);
    const int ndim = static_cast<int>(x.shape().size());
    for (const int dim : list.dims) {
      if (Has(DimOf(x, dim))) Fail("dim ", dim, " is named twice");
      dims.push_back(DimOf(x, dim));
    }
    for (int dim = 0; list.dims.empty() && dim < ndim; ++dim) dims.push_back(dim);
    const std::string letters = Letters(ndim);
    rule_dims = letters + "->";
    for (int dim = 0; dim < ndim; ++dim) {
      if (Has(dim)) count *= x.shape()[dim];
      if (!Has(dim) || keep_dims) rule_dims += Has(dim) ? '1' : letters[dim];
    }
  }

  bool Has(int dim) const { return std::ranges::count(dims, dim) > 0; }
  // The local result's shape, with the reduced dims kept.
  Shape KeptShape(const LocalCall& call) const {
    Shape shape = call.input_shape(0);
    for (const int dim : dims) shape[dim] = 1;
    return shape;
  }

  // Over all the ranks that hold a part of these dims.
  Tensor FoldEverywhere(const LocalCall& call, Fold fold, const Tensor& x, DType dtype) const {
    const Tensor own = Tensor::Empty(KeptShape(call), dtype, call.world().allocator());
    math::Reduce(own, fold, x);
    const std::vector<int> group = call.Group(0, dims);
    const Reduction reduction = fold == Fold::kMax   ? Reduction::kMax
                                : fold == Fold::kMin ? Reduction::kMin
                                                     : Reduction::kSum;
    return group.size() == 1 ? own : OrThrow(AllReduce(call.world(), group, own, reduction));
  }

  std::vector<int> dims;
  std::string rule_dims;
  // Of the global tensor's elements in each result.
  int64_t count = 1;
};

DTensor Summed(std::string_view name, const DTensor& x, const ReducedDims& over, double divisor) {
  const DType dtype = IsFloating(x.dtype()) ? x.dtype() : DType::kI64;
  Operator op{.name = name,
              .rule = {over.rule_dims},
              .dtypes = {dtype},
              .forward =
                  [&](LocalForward& call) {
                    math::Reduce(call.NewOutput().View(over.KeptShape(call)), Fold::kSum,
                                 call.input(0), divisor);
                  },
              .backward =
                  [over, divisor](LocalBackward& call) {
                    const Tensor gradient = call.output_gradient().View(over.KeptShape(call));
                    math::Map(call.NewGradient(0), Function::kDiv, gradient, divisor);
                  }};
  if (dtype == x.dtype()) op.rule.linear_in = {{0}};
  return Apply(op, {&x, 1});
}

DTensor Extreme(std::string_view name, Fold fold, const DTensor& x, const DimList& dims,
                bool keep_dims) {
  const OperationScope scope(name);
  const ReducedDims over(x, dims, keep_dims);
  if (over.count == 0)
    Fail("there are no elements to choose from in shape ", ShapeToString(x.shape()));
  return Apply(
      {.name = name,
       .rule = {.dims = over.rule_dims, .reduces_itself = true},
       .forward =
           [&](LocalForward& call) {
             const Tensor extreme = over.FoldEverywhere(call, fold, call.input(0), x.dtype());
             call.SetOutput(0, extreme.View(call.output_shape()));
             call.KeepInput(0);
             call.Save(extreme);
           },
       .backward =
           [over](LocalBackward& call) {
             const Tensor& gradient = call.NewGradient(0);
             math::Map(gradient, Function::kEqual, call.input(0), call.saved(0));
             const Tensor share = over.FoldEverywhere(call, Fold::kSum, gradient, DType::kF32);
             math::Map(share, Function::kDiv, call.output_gradient().View(share.shape()), share);
             math::Map(gradient, Function::kMul, gradient, share);
           }},
      {&x, 1});
}

// Of any positive, finite `p`.
void NormForward(LocalForward& call, const ReducedDims& over, double p) {
  Tensor terms = call.input(0);
  if (p != 2) {
    terms = Tensor::Empty(terms.shape(), DType::kF32, call.world().allocator());
    math::Map(terms, Function::kAbs, call.input(0));
    if (p != 1) math::Map(terms, Function::kPow, terms, p);
  }
  const Tensor norm =
      over.FoldEverywhere(call, p == 2 ? Fold::kSumOfSquares : Fold::kSum, terms, DType::kF32);
  math::Map(norm, p == 2 ? Function::kSqrt : Function::kPow, norm, 1 / p);
  math::Map(call.NewOutput().View(norm.shape()), Function::kCopy, norm);
  call.KeepInput(0);
  call.Save(norm);
}

// The slope is sign(x) (|x| / norm)^(p - 1), and 0 where x is.
void NormBackward(LocalBackward& call, double p) {
  const Tensor &x = call.input(0), &norm = call.saved(0);
  const Tensor slope = Tensor::Empty(x.shape(), DType::kF32, call.world().allocator());
  math::Map(slope, Function::kDivOrZero, x, norm);
  if (p != 2) {
    math::Map(slope, Function::kAbs, slope);
    math::Map(slope, Function::kPow, slope, p - 1);
    math::MapGradient(slope, Function::kAbs, 0, slope, x);
  }
  math::Map(call.NewGradient(0), Function::kMul, slope, call.output_gradient().View(norm.shape()));
}

}  // namespace
}  // namespace ops

DTensor Sum(const DTensor& x, const DimList& dims, bool keep_dims) {
  const OperationScope scope("Sum");
  return ops::Summed("Sum", x, {x, dims, keep_dims}, 1);
}

DTensor Mean(const DTensor& x, const DimList& dims, bool keep_dims) {
  const OperationScope scope("Mean");
  ops::ExpectFloat(x);
  const ops::ReducedDims over(x, dims, keep_dims);
  return ops::Summed("Mean", x, over, static_cast<double>(over.count));
}

DTensor Max(const DTensor& x, const DimList& dims, bool keep_dims) {
  return ops::Extreme("Max", math::Fold::kMax, x, dims, keep_dims);
}
DTensor Min(const DTensor& x, const DimList& dims, bool keep_dims) {
  return ops::Extreme("Min", math::Fold::kMin, x, dims, keep_dims);
}

DTensor ArgMax(const DTensor& x, int dim, bool keep_dims) {
  const OperationScope scope("ArgMax");
  const ops::ReducedDims over(x, dim, keep_dims);
  if (over.count == 0)
    ops::Fail("there are no elements to choose from in shape ", ShapeToString(x.shape()));
  dim = over.dims[0];
  const auto forward = [&](LocalForward& call) {
    const Tensor largest = over.FoldEverywhere(call, math::Fold::kMax, call.input(0), x.dtype());
    const Tensor first = call.NewOutput().View(largest.shape());
    const Tensor rows = call.input(0).Transpose(dim, -1);
    math::Launcher(math::Kernel::kFirstMatch, rows.shape())
        .Add({first.Transpose(dim, -1), rows, largest.Transpose(dim, -1)})
        .WithInteger(call.Offset(0, dim))
        .Run();
    OrThrow(AllReduceInPlace(call.world(), call.Group(0, over.dims), first, Reduction::kMin));
  };
  return Apply({.name = "ArgMax",
                .rule = {.dims = over.rule_dims,
                         .contiguous = over.rule_dims.substr(dim, 1),
                         .reduces_itself = true},
                .dtypes = {DType::kI64},
                .forward = forward},
               {x.Detach()});
}

DTensor Norm(const DTensor& x, double p, const DimList& dims, bool keep_dims) {
  const OperationScope scope("Norm");
  ops::ExpectFloat(x);
  if (!(p > 0)) ops::Fail("p is ", p, "; give a positive one");
  if (std::isinf(p)) return Max(Abs(x), dims, keep_dims);
  const ops::ReducedDims over(x, dims, keep_dims);
  return Apply({.name = "Norm",
                .rule = {.dims = over.rule_dims, .reduces_itself = true},
                .forward = [&](LocalForward& call) { ops::NormForward(call, over, p); },
                .backward = [p](LocalBackward& call) { ops::NormBackward(call, p); }},
               {&x, 1});
}

}  // namespace dtensor
