#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/dtensor/ops/internal/signature.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

using math::Kernel;
using math::Launcher;

// Then it is cheaper to exchange each row's sums than the rows.
bool HasRowsAcrossRanks(const DTensor& x, int dim) {
  int64_t parts = 1;
  for (const int axis : AxesThatCut(x.layout(), {dim})) parts *= x.layout().mesh().shape()[axis];
  return parts > 1 && x.layout().addend_count() == 1 && x.shape()[dim] > 0;
}

struct Normalization {
  void operator()(LocalForward& call) const {
    const Tensor& x = call.input(0);
    Shape shape = x.shape();
    shape.back() = 1;
    const Tensor mean = Tensor::Empty(shape, DType::kF32, call.world().allocator());
    const Tensor inverse = Tensor::Empty(shape, DType::kF32, call.world().allocator());
    Launcher(Kernel::kNormalize, x.shape())
        .Add({call.NewOutput(), mean, inverse, x, Weight(call),
              bias > 0 ? math::Input(call.input(bias)) : 0})
        .WithInteger(is_centred)
        .WithReals({epsilon})
        .Run();
    call.KeepInput(0);
    call.KeepInput(weight);
    call.Save(mean);
    call.Save(inverse);
  }

  void operator()(LocalBackward& call) const {
    const Tensor &x = call.input(0), &gradient = call.output_gradient();
    const Tensor shares = Tensor::Empty(x.shape(), DType::kF32, call.world().allocator());
    Launcher(Kernel::kNormalizeGradient, x.shape())
        .Add({call.NewGradient(0), shares, call.saved(0), call.saved(1), x, Weight(call), gradient})
        .WithInteger(is_centred)
        .Run();
    if (weight > 0 && call.needs_gradient(weight))
      math::Reduce(call.NewGradient(weight), math::Fold::kSum, shares);
    if (bias > 0 && call.needs_gradient(bias))
      math::Reduce(call.NewGradient(bias), math::Fold::kSum, gradient);
  }

  math::Input Weight(const LocalCall& call) const {
    return weight > 0 ? math::Input(call.input(weight)) : 1;
  }

  bool is_centred;
  double epsilon;
  // Their numbers among the inputs, or 0.
  int weight;
  int bias;
};

DTensor Normalized(std::string_view name, const DTensor& x, const std::optional<DTensor>& weight,
                   const std::optional<DTensor>& bias, bool is_centred, double epsilon) {
  const OperationScope scope(name);
  ExpectFloat(x);
  const int last = DimOf(x, -1);
  absl::InlinedVector<DTensor, 3> inputs = {x};
  std::string dims = "...d";
  for (const std::optional<DTensor>* parameter : {&weight, &bias}) {
    if (!*parameter) continue;
    ExpectFloat(**parameter);
    if ((*parameter)->shape() != Shape{x.shape()[last]}) {
      Fail("a weight or bias of shape ", ShapeToString((*parameter)->shape()),
           " doesn't fit the last dim of ", ShapeToString(x.shape()));
    }
    inputs.push_back(**parameter);
    dims += ",d";
  }
  if (HasRowsAcrossRanks(x, last)) {
    DTensor y = Cast(x, DType::kF32);
    if (is_centred) y = y - Reduced(Mean(y, last, true));
    y = y * Rsqrt(Reduced(Mean(y * y, last, true)) + epsilon);
    if (weight) y = y * *weight;
    return Cast(bias ? y + *bias : y, x.dtype());
  }
  const Normalization local{is_centred, epsilon, weight ? 1 : 0,
                            bias ? static_cast<int>(inputs.size()) - 1 : 0};
  return Apply({.name = name,
                .rule = {.dims = dims + "->...d", .whole = "d"},
                .forward = std::ref(local),
                .backward = local},
               inputs);
}

}  // namespace
}  // namespace ops

DTensor Softmax(const DTensor& x, int dim) {
  const OperationScope scope("Softmax");
  ops::ExpectFloat(x);
  dim = ops::DimOf(x, dim);
  if (ops::HasRowsAcrossRanks(x, dim)) {
    const DTensor wide = Cast(x, DType::kF32);
    const DTensor weights = Exp(wide - Max(wide.Detach(), dim, true));
    return Cast(weights / ops::Reduced(Sum(weights, dim, true)), x.dtype());
  }
  const auto forward = [=](LocalForward& call) {
    const Tensor out = call.NewOutput().Transpose(dim, -1);
    const Tensor scratch =
        out.dtype() == DType::kF32 ? out : Tensor::Empty(out.shape(), DType::kF32, out.allocator());
    math::Launcher(math::Kernel::kSoftmax, out.shape())
        .Add({out, scratch, call.input(0).Transpose(dim, -1)})
        .Run();
    call.Save(out);
  };
  const auto backward = [=](LocalBackward& call) {
    math::Launcher(math::Kernel::kSoftmaxGradient, call.saved(0).shape())
        .Add({call.NewGradient(0).Transpose(dim, -1), call.saved(0),
              call.output_gradient().Transpose(dim, -1)})
        .Run();
  };
  const std::string letters = ops::Letters(static_cast<int>(x.shape().size()));
  return Apply({.name = "Softmax",
                .rule = {.dims = letters + "->" + letters, .whole = letters.substr(dim, 1)},
                .forward = forward,
                .backward = backward},
               {&x, 1});
}

DTensor LayerNorm(const DTensor& x, const std::optional<DTensor>& weight,
                  const std::optional<DTensor>& bias, double epsilon) {
  return ops::Normalized("LayerNorm", x, weight, bias, /*is_centred=*/true, epsilon);
}

DTensor RmsNorm(const DTensor& x, const std::optional<DTensor>& weight, double epsilon) {
  return ops::Normalized("RmsNorm", x, weight, std::nullopt, /*is_centred=*/false, epsilon);
}

}  // namespace dtensor
