#include "dtensor/nn/float8/internal/scaled_linear.h"

#include "dtensor/base/internal/vectors.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/kept.h"
#include "dtensor/tensor/internal/math/float8.h"

namespace dtensor::nn {
namespace {

using autograd::Access;

constexpr std::string_view kFloat8Linear = "Float8Linear";

bool IsPerTensor(const Float8MatMulConfig& config) {
  return config.enabled && config.scaling == Float8Scaling::kTensor;
}

// An operand is a matrix whose rows are all its dims but the last. A matmul sums over one or the
// other.
enum class Summed : uint8_t { kRows, kColumns };

Summed Other(Summed summed) { return summed == Summed::kRows ? Summed::kColumns : Summed::kRows; }

struct Matmul {
  // As this matmul takes it. A tensor that has a scale keeps it if that suits.
  DTensor Operand(const DTensor& x, DType dtype, Summed summed) const {
    if (!config.enabled) return Cast(x, high_precision);
    Dims block;
    if (config.scaling == Float8Scaling::kRow) {
      block.assign(x.shape().size(), summed == Summed::kRows ? Float8Scale::kWholeDim : 1);
      block.back() = summed == Summed::kRows ? 1 : Float8Scale::kWholeDim;
    }
    if (x.has_scale() && (Access::ScaleOf(x).is_per_tensor() || Access::ScaleOf(x).block == block))
      return x;
    const DTensor values = ops::Reduced(FromFloat8(x));
    return ops::Quantized(values, ops::DynamicScale(values, block, dtype, power_of_two), block,
                          dtype);
  }
  DTensor First(const DTensor& x) const { return Operand(x, config.first_dtype, first_summed); }
  DTensor Second(const DTensor& x) const { return Operand(x, config.second_dtype, second_summed); }

  static math::ScaledMatrix MatrixOf(const LocalCall& call, int input, bool is_transposed) {
    const Tensor& scale = call.input_scale(input);
    const math::ScaledMatrix matrix{
        ops::AsRows(call.input(input)),
        scale.defined() && scale.ndim() > 0 ? ops::AsRows(scale) : scale};
    return is_transposed ? matrix.Transposed() : matrix;
  }

  // Of operands that are cast already, and perhaps a bias.
  DTensor Run(std::string dims, absl::Span<const DTensor> operands, DType dtype,
              bool transposes_result = false) const {
    const bool has_bias = operands.size() == 3;
    const auto forward = [&](LocalForward& call) {
      math::ScaledMatrix a = MatrixOf(call, 0, first_summed == Summed::kRows),
                         b = MatrixOf(call, 1, second_summed == Summed::kColumns);
      if (transposes_result) a = std::exchange(b, a.Transposed()).Transposed();
      const Tensor out = ops::AsRows(call.NewOutput()), bias = has_bias ? call.input(2) : Tensor();
      if (config.enabled) return math::ScaledMatMul(out, a, b, bias, config.fast_accumulation);
      const Tensor product = out.dtype() == high_precision
                                 ? out
                                 : Tensor::Empty(out.shape(), DType::kF32, out.allocator());
      math::MatMul(product, a.payload, b.payload,
                   {.bias = has_bias ? math::Cast(bias, high_precision) : bias});
      if (out.dtype() != high_precision) math::Map(out, math::Function::kCopy, product);
    };
    return Apply({.name = kFloat8Linear,
                  .rule = {.dims = std::move(dims), .added = has_bias ? 2 : -1},
                  .dtypes = {dtype},
                  .forward = forward,
                  .scales = Operator::Scales::kRead},
                 operands);
  }

  Float8MatMulConfig config;
  Summed first_summed;
  Summed second_summed;
  bool power_of_two;
  DType high_precision;
};

struct LinearGradients {
  autograd::Gradients operator()(absl::Span<const DTensor> of_outputs) const {
    autograd::Gradients gradients(3);
    DTensor gradient = of_outputs[0];
    if (bias_dtype) {
      const DTensor wide = Cast(gradient, DType::kF32);
      const std::vector<int> leading = Indices(gradient.shape().size() - 1);
      const DTensor sum = leading.empty() ? wide : Sum(wide, leading);
      // Cast would reduce a Partial now.
      gradients[2] = Access::Like(sum, math::Cast(sum.local(), *bias_dtype));
    }
    if (!weight && !x) return gradients;
    if (has_one_gradient_cast) gradient = to_input.First(gradient);
    if (gradient.layout() != output_layout)
      gradient = OrThrow(gradient.Redistribute(output_layout));
    if (weight) {
      const DTensor first = to_input.First(gradient);
      gradients[0] = to_input.Run(is_out_in ? "...n,nk->...k" : "...n,kn->...k",
                                  {first, to_input.Second(weight->Get())}, to_input.high_precision);
    }
    if (x) {
      const DTensor first = to_weight.First(gradient);
      // The casts come now, since finding their scales would wait for the reduction.
      auto multiply = [matmul = to_weight, first, second = to_weight.Second(x->Get()),
                       dtype = weight_dtype, is_out_in = is_out_in] {
        return matmul.Run(is_out_in ? "...n,...k->nk" : "...n,...k->kn", {first, second}, dtype,
                          !is_out_in);
      };
      const std::optional<DTensor>& of_input = gradients[0].value;
      gradients[1] = of_input && autograd::IsWorthOverlapping(first.world(), of_input->layout())
                         ? autograd::Gradient::Later(std::move(multiply))
                         : multiply();
    }
    return gradients;
  }

  Matmul to_input;
  Matmul to_weight;
  bool is_out_in;
  bool has_one_gradient_cast;
  // Of the matmul's own result, with no Partial.
  Layout output_layout;
  DType weight_dtype;
  // Each is set only if a gradient needs it.
  std::optional<DType> bias_dtype = std::nullopt;
  std::optional<Kept> x = std::nullopt;
  std::optional<Kept> weight = std::nullopt;
};

}  // namespace

bool HasOneWeightCast(const Float8Config& config) {
  return IsPerTensor(config.output) && IsPerTensor(config.input_gradient) &&
         config.output.second_dtype == config.input_gradient.second_dtype;
}

bool HasOneInputCast(const Float8Config& config) {
  return IsPerTensor(config.output) && IsPerTensor(config.weight_gradient) &&
         config.output.first_dtype == config.weight_gradient.second_dtype;
}

bool HasOneGradientCast(const Float8Config& config) {
  return IsPerTensor(config.input_gradient) && IsPerTensor(config.weight_gradient) &&
         config.input_gradient.first_dtype == config.weight_gradient.first_dtype;
}

DTensor ScaledLinear(const DTensor& x, const DTensor& weight, const std::optional<DTensor>& bias,
                     WeightOrder order, const Float8Config& config) {
  const OperationScope scope(kFloat8Linear);
  if (!x.has_scale()) ops::ExpectFloat(x);
  ops::DimOf(x, -1);
  const bool is_out_in = order == WeightOrder::kOutIn;
  const Summed in_features = is_out_in ? Summed::kColumns : Summed::kRows;
  const auto matmul = [&](const Float8MatMulConfig& own, Summed first, Summed second) {
    return Matmul{own, first, second, config.power_of_two_scales, x.original_dtype()};
  };
  const Matmul to_output = matmul(config.output, Summed::kColumns, in_features);

  absl::InlinedVector<DTensor, 3> inputs = {x, weight}, operands;
  if (bias) inputs.push_back(*bias);
  DTensor y = [&] {
    const NoGradScope no_grad;
    // The weight comes first, while the input may still be arriving.
    const DTensor second = to_output.Second(weight);
    operands = {to_output.First(x), second};
    if (bias) operands.push_back(*bias);
    return to_output.Run(
        absl::StrCat(is_out_in ? "...k,nk" : "...k,kn", bias ? ",n" : "", "->...n"), operands,
        x.original_dtype());
  }();
  autograd::PassOnGaps(inputs, {&y, 1});
  if (!autograd::IsRecorded(inputs)) return y;

  LinearGradients gradients{matmul(config.input_gradient, Summed::kColumns, Other(in_features)),
                            matmul(config.weight_gradient, Summed::kRows, Summed::kRows),
                            is_out_in,
                            HasOneGradientCast(config),
                            autograd::WithoutPartials(y.bound_layout()).layout(),
                            weight.original_dtype()};
  std::vector<std::shared_ptr<autograd::Regather>> regathers;
  if (x.requires_grad())
    gradients.weight.emplace(
        HasOneWeightCast(config) && Access::ShardsOf(weight) == nullptr ? operands[1] : weight,
        regathers);
  if (weight.requires_grad())
    gradients.x.emplace(HasOneInputCast(config) ? operands[0] : x, regathers);
  if (bias && bias->requires_grad()) gradients.bias_dtype = bias->dtype();
  if (autograd::Node* node = autograd::Record(inputs, {&y, 1}, std::move(gradients)))
    node->regathers = std::move(regathers);
  autograd::TakeFloat8Gradient(y);
  return y;
}

void TakeGradientBeforeItMoves(const DTensor& output) {
  const autograd::Edge& edge = Access::EdgeOf(output);
  if (edge.node == nullptr || edge.node->operation != kFloat8Linear) return;
  edge.node->outputs[edge.output].layout = autograd::WithoutPartials(output.bound_layout());
}

}  // namespace dtensor::nn
