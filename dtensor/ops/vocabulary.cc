// Embedding and CrossEntropy, in which each rank may hold one range of the vocabulary.

#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/id_check.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

using math::Function;
using math::Kernel;
using math::Launcher;

void ExpectIds(const DTensor& ids) {
  if (IsFloating(ids.dtype()) || ids.dtype() == DType::kBool)
    Fail("ids are integers, not ", ToString(ids.dtype()));
}

Tensor AsColumn(const Tensor& x) { return x.ViewOrCopy({x.num_elements(), 1}); }

void EmbeddingForward(LocalForward& call) {
  const Tensor rows = AsRows(call.NewOutput());
  Launcher(Kernel::kGatherRows, rows.shape())
      .Add({rows, AsColumn(call.input(0))})
      .AddStack(call.input(1))
      .Add(call.global_shape(1)[0])
      .WithInteger(call.Offset(1, 0))
      .Run();
  call.KeepInput(0);
}

void EmbeddingBackward(LocalBackward& call) {
  const Tensor total = Tensor::Zeros(call.input_shape(1), DType::kF32, call.world().allocator());
  math::ScatterRows(total, AsColumn(call.input(0)), AsRows(call.output_gradient()),
                    call.Offset(1, 0));
  call.SetGradient(1, math::Cast(total, call.input_dtype(1)));
}

// The ranks exchange three numbers for each row.
void CrossEntropyForward(LocalForward& call, int64_t ignore_index) {
  World& world = call.world();

  const Tensor logits = AsRows(call.input(0)), targets = AsColumn(call.input(1));
  const Tensor both = Tensor::Empty({2 * logits.size(0), 1}, DType::kF32, world.allocator());
  const Tensor sum = both.Slice(0, 0, logits.size(0)),
               picked = both.Slice(0, logits.size(0), both.size(0));
  Tensor largest = Tensor::Empty(sum.shape(), DType::kF32, world.allocator());
  Launcher(Kernel::kCrossEntropy, logits.shape())
      .Add({largest, sum, picked, logits, targets, call.global_shape(0).back(), ignore_index})
      .WithInteger(call.Offset(0, -1))
      .Run();
  if (const std::vector<int> group = call.Group(0, {-1}); group.size() > 1) {
    const Tensor own =
        std::exchange(largest, OrThrow(AllReduce(world, group, largest, Reduction::kMax)));
    math::Map(own, Function::kSub, own, largest);
    math::Map(sum, Function::kMul, sum, math::Mapped(Function::kExp, own));
    OrThrow(AllReduceInPlace(world, group, both));
  }
  const Tensor is_counted = Tensor::Empty(targets.shape(), DType::kBool, world.allocator());
  math::Map(is_counted, Function::kNotEqual, targets, ignore_index);
  math::Map(picked, Function::kSub, largest, picked);
  math::Map(picked, Function::kAdd, picked, math::Mapped(Function::kLog, sum));
  math::Map(AsColumn(call.NewOutput()), Function::kWhere, is_counted, picked, 0);
  call.KeepInput(0);
  call.KeepInput(1);
  call.Save(largest);
  call.Save(sum);
  call.Save(is_counted);
}

void CrossEntropyBackward(LocalBackward& call) {
  const Tensor gradient =
      Tensor::Empty(call.saved(0).shape(), DType::kF32, call.world().allocator());
  math::Map(gradient, Function::kWhere, call.saved(2), AsColumn(call.output_gradient()), 0);
  // The logits may be a model's largest tensor, so their gradient takes their place if it can.
  const Tensor& logits = call.input(0);
  const bool is_free = logits.storage().is_unique() && logits.is_contiguous() &&
                       &logits.allocator() == &call.world().allocator();
  if (is_free) call.SetGradient(0, logits);
  const Tensor rows = AsRows(is_free ? logits : call.NewGradient(0));
  Launcher(Kernel::kCrossEntropyGradient, rows.shape())
      .Add({rows, AsRows(call.input(0)), AsColumn(call.input(1)), call.saved(0), call.saved(1),
            gradient})
      .WithInteger(call.Offset(0, -1))
      .Run();
}

// Unlike Div, it keeps a Partial: if the count is 0 then so is every addend, and NaN is right.
DTensor MeanOfLosses(const DTensor& total, const DTensor& count) {
  return Apply({.name = "CrossEntropy",
                .rule = {.dims = "...,...->...", .linear_in = {{0}}},
                .forward =
                    [](LocalForward& call) {
                      math::Map(call.NewOutput(), Function::kDiv, call.input(0), call.input(1));
                      call.KeepInput(1);
                    },
                .backward =
                    [](LocalBackward& call) {
                      math::Map(call.NewGradient(0), Function::kDiv, call.output_gradient(),
                                call.input(1));
                    }},
               {total, count});
}

}  // namespace
}  // namespace ops

DTensor Embedding(const DTensor& ids, const DTensor& table) {
  const OperationScope scope("Embedding");
  ops::ExpectIds(ids);
  ops::ExpectFloat(table);
  if (table.shape().size() == 2) ops::CheckIds(ids, table, ops::IdKind::kToken, table.shape()[0]);
  return Apply({.name = "Embedding",
                .rule = {.dims = "...,vd->...d", .contiguous = "v", .linear_in = {{1}}},
                .dtypes = {table.dtype()},
                .forward = ops::EmbeddingForward,
                .backward = ops::EmbeddingBackward},
               {ids, table});
}

DTensor CrossEntropy(const DTensor& logits, const DTensor& targets,
                     const CrossEntropyOptions& options) {
  const OperationScope scope("CrossEntropy");
  ops::ExpectFloat(logits);
  ops::ExpectIds(targets);
  if (DimsView(logits.shape()).first(ops::DimOf(logits, -1)) != DimsView(targets.shape())) {
    ops::Fail("logits of shape ", ShapeToString(logits.shape()),
              " need a target for each row, not shape ", ShapeToString(targets.shape()));
  }
  ops::CheckIds(targets, logits, ops::IdKind::kToken, logits.shape().back(), options.ignore_index);
  DTensor losses = Apply(
      {.name = "CrossEntropy",
       .rule = {.dims = "...v,...->...", .contiguous = "v", .reduces_itself = true},
       .dtypes = {DType::kF32},
       .forward = [&](LocalForward& call) { ops::CrossEntropyForward(call, options.ignore_index); },
       .backward = ops::CrossEntropyBackward},
      {logits, targets});
  if (options.result == CrossEntropyOptions::Result::kEach) return losses;
  if (options.result == CrossEntropyOptions::Result::kSum) return Sum(losses);
  // The count goes where the losses are, which may be another mesh than the targets'.
  const DTensor total = Sum(losses);
  const DTensor count = Sum(NotEqual(targets, options.ignore_index));
  return ops::MeanOfLosses(
      total, OrThrow(count.Redistribute(autograd::WithoutPartials(total.bound_layout()).layout())));
}

}  // namespace dtensor
