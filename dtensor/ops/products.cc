#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

// The leading dims of `like`, and then those of a matrix.
Shape BatchShape(DimsView like, int64_t rows, int64_t columns) {
  Shape shape(like.begin(), like.end() - 2);
  shape.insert(shape.end(), {rows, columns});
  return shape;
}

// `out` is contiguous, and has the batch dims of both.
void MultiplyBatches(const Tensor& out, const Tensor& a, const Tensor& b) {
  const int64_t count = NumElements(DimsView(out.shape()).first(out.ndim() - 2));
  const auto batch = [&](const Tensor& x) {
    return x.Expand(BatchShape(out.shape(), x.size(-2), x.size(-1)))
        .ViewOrCopy({count, x.size(-2), x.size(-1)});
  };
  math::MatMul(batch(out), batch(a), batch(b));
}

void BatchesBackward(LocalBackward& call) {
  const Tensor& gradient = call.output_gradient();
  for (int input = 0; input < 2; ++input) {
    if (!call.needs_gradient(input)) continue;
    const Shape& shape = call.input_shape(input);
    const Tensor each = Tensor::Empty(BatchShape(gradient.shape(), shape.end()[-2], shape.back()),
                                      gradient.dtype(), call.world().allocator());
    const Tensor other = call.input(1 - input).Transpose(-1, -2);
    input == 0 ? MultiplyBatches(each, gradient, other) : MultiplyBatches(each, other, gradient);
    call.SetGradient(input, math::SumToShape(each, shape, each.dtype()));
  }
}

void KeepFactors(LocalForward& call) {
  if (call.needs_gradient(0)) call.KeepInput(1);
  if (call.needs_gradient(1)) call.KeepInput(0);
}

void LinearBackward(LocalBackward& call, bool has_bias, bool is_out_in) {
  const Tensor gradient = AsRows(call.output_gradient());
  if (call.needs_gradient(0)) {
    math::MatMul(AsRows(call.NewGradient(0)), gradient,
                 is_out_in ? call.input(1) : call.input(1).Transpose(0, 1));
  }
  if (call.needs_gradient(1)) {
    const Tensor x = AsRows(call.input(0));
    math::MatMul(call.NewGradient(1), (is_out_in ? gradient : x).Transpose(0, 1),
                 is_out_in ? x : gradient);
  }
  if (has_bias && call.needs_gradient(2))
    math::Reduce(call.NewGradient(2), math::Fold::kSum, gradient);
}

DTensor WithDim(const DTensor& vector, int dim) {
  return Reshape(vector, dim == 0 ? Shape{1, vector.shape()[0]} : Shape{vector.shape()[0], 1});
}

DTensor WithoutDim(const DTensor& x, int from_end) {
  Shape shape = x.shape();
  shape.erase(shape.end() - from_end);
  return Reshape(x, shape);
}

}  // namespace
}  // namespace ops

DTensor Linear(const DTensor& x, const DTensor& weight, const std::optional<DTensor>& bias,
               WeightOrder order) {
  const OperationScope scope("Linear");
  absl::InlinedVector<DTensor, 3> inputs = {x, weight};
  if (bias) inputs.push_back(*bias);
  ops::ExpectFloat(x);
  for (const DTensor& input : inputs) ops::ExpectSameDType(x, input);
  const bool has_bias = bias.has_value(), is_out_in = order == WeightOrder::kOutIn;
  return Apply(
      {.name = "Linear",
       .rule = {.dims =
                    absl::StrCat(is_out_in ? "...k,nk" : "...k,kn", has_bias ? ",n" : "", "->...n"),
                .added = has_bias ? 2 : -1},
       .forward =
           [=](LocalForward& call) {
             math::MatMul(ops::AsRows(call.NewOutput()), ops::AsRows(call.input(0)),
                          is_out_in ? call.input(1).Transpose(0, 1) : call.input(1),
                          {.bias = has_bias ? call.input(2) : Tensor()});
             ops::KeepFactors(call);
           },
       .backward = [=](LocalBackward& call) { ops::LinearBackward(call, has_bias, is_out_in); },
       .late_input = 1},
      inputs);
}

DTensor MatMul(const DTensor& a, const DTensor& b) {
  const OperationScope scope("MatMul");
  if (a.shape().empty() || b.shape().empty()) ops::Fail("an input is a scalar; use Mul");
  if (b.shape().size() == 2) return Linear(a, b, std::nullopt, WeightOrder::kInOut);
  if (b.shape().size() == 1) return ops::WithoutDim(MatMul(a, ops::WithDim(b, 1)), 1);
  if (a.shape().size() == 1) return ops::WithoutDim(MatMul(ops::WithDim(a, 0), b), 2);
  ops::ExpectFloat(a);
  ops::ExpectSameDType(a, b);
  return Apply({.name = "MatMul",
                .rule = {.dims = "...mk,...kn->...mn"},
                .forward =
                    [](LocalForward& call) {
                      ops::MultiplyBatches(call.NewOutput(), call.input(0), call.input(1));
                      ops::KeepFactors(call);
                    },
                .backward = ops::BatchesBackward},
               {a, b});
}

}  // namespace dtensor
