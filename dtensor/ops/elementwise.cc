#include <algorithm>
#include <cmath>

#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

using math::Function;

bool IsComparison(Function function) {
  return function >= Function::kEqual && function <= Function::kLessEqual;
}
bool HasCondition(Function function) {
  return function == Function::kWhere || function == Function::kScaleWhere;
}

bool KeepsIntegers(Function function) {
  constexpr Function kFunctions[] = {Function::kNeg,     Function::kAbs,     Function::kRelu,
                                     Function::kAdd,     Function::kSub,     Function::kMul,
                                     Function::kMaximum, Function::kMinimum, Function::kWhere};
  return IsComparison(function) || std::ranges::count(kFunctions, function) > 0;
}

// The dtype in which the operands meet.
DType CommonDType(Function function, absl::Span<const TensorOrScalar> operands) {
  std::optional<DType> common;
  bool needs_float = !KeepsIntegers(function);
  bool has_number = false;
  for (const TensorOrScalar& operand : operands.subspan(HasCondition(function) ? 1 : 0)) {
    if (operand.tensor() == nullptr) {
      needs_float |= !operand.scalar().is_integer();
      has_number = true;
      continue;
    }
    ExpectArithmetic(*operand.tensor());
    const DType dtype = operand.tensor()->dtype();
    if (!common || *common == DType::kBool || (IsFloating(dtype) && !IsFloating(*common))) {
      common = dtype;
    } else if (dtype != *common && dtype != DType::kBool &&
               IsFloating(dtype) == IsFloating(*common)) {
      common = IsFloating(dtype) ? DType::kF32 : DType::kI64;
    }
  }
  if (common && IsFloating(*common)) return *common;
  if (needs_float) return DType::kF32;
  return !common || (*common == DType::kBool && has_number) ? DType::kI64 : *common;
}

// As masks of a, b and c.
absl::InlinedVector<unsigned, 2> LinearOperands(Function function) {
  switch (function) {
    case Function::kNeg:
    case Function::kDiv:
      return {0b001};
    case Function::kAdd:
    case Function::kSub:
      return {0b011};
    case Function::kMul:
      return {0b001, 0b010};
    case Function::kWhere:
      return {0b110};
    case Function::kScaleWhere:
      return {0b010};
    default:
      return {};
  }
}

// The operands that the derivative by operand `by` reads.
unsigned OperandsRead(Function function, int by) {
  if (function == Function::kAdd || function == Function::kSub || function == Function::kNeg)
    return 0;
  if (function == Function::kMul) return by == 0 ? 0b010 : 0b001;
  if (function == Function::kDiv && by == 0) return 0b010;
  return HasCondition(function) ? 0b001 : 0b111;
}

// Which of a call's inputs, or which constant, each operand is.
struct ElementwiseCall {
  math::Input Operand(const LocalCall& call, int index, unsigned read = 0b111) const {
    if (inputs[index] < 0) return constants[index];
    return (read >> index & 1) != 0 ? math::Input(call.input(inputs[index])) : math::Input();
  }
  bool NeedsGradient(const LocalCall& call, int index) const {
    return inputs[index] >= 0 && call.needs_gradient(inputs[index]);
  }

  void operator()(LocalForward& call) const {
    math::Map(call.NewOutput(), function, Operand(call, 0), Operand(call, 1), Operand(call, 2));
    unsigned read = 0;
    for (int by = 0; by < 3; ++by) read |= NeedsGradient(call, by) ? OperandsRead(function, by) : 0;
    for (int i = 0; i < 3; ++i) {
      if (inputs[i] >= 0 && (read >> i & 1) != 0) call.KeepInput(inputs[i]);
    }
  }

  void operator()(LocalBackward& call) const {
    for (int by = 0; by < 3; ++by) {
      if (!NeedsGradient(call, by)) continue;
      const Shape& shape = call.input_shape(inputs[by]);
      const DType dtype = call.input_dtype(inputs[by]);
      Tensor gradient = call.output_gradient();
      if (function != Function::kAdd && (function != Function::kSub || by != 0)) {
        const unsigned read = OperandsRead(function, by);
        gradient = Tensor::Empty(gradient.shape(), gradient.shape() == shape ? dtype : DType::kF32,
                                 call.world().allocator());
        math::MapGradient(gradient, function, by, call.output_gradient(), Operand(call, 0, read),
                          Operand(call, 1, read), Operand(call, 2, read));
      }
      call.SetGradient(inputs[by], math::SumToShape(gradient, shape, dtype));
    }
  }

  Function function;
  int inputs[3] = {-1, -1, -1};
  Scalar constants[3] = {0, 0, 0};
};

Scalar RoundedTo(DType dtype, Scalar value) {
  std::byte element[8];
  value.Store(dtype, element);
  return Scalar::Load(dtype, element);
}

DTensor Copied(std::string_view name, const DTensor& x, DType dtype) {
  Operator op{.name = name,
              .rule = {"...->..."},
              .dtypes = {dtype},
              .forward =
                  [&](LocalForward& call) {
                    const Tensor& input = call.input(0);
                    call.SetOutput(0, dtype == x.dtype() ? input.Clone(call.world().allocator())
                                                         : math::Cast(input, dtype));
                  },
              .backward =
                  [](LocalBackward& call) {
                    call.SetGradient(0, math::Cast(call.output_gradient(), call.input_dtype(0)));
                  }};
  // Rounding is not linear.
  if (dtype == x.dtype()) op.rule.linear_in = {{0}};
  return Apply(op, {&x, 1});
}

}  // namespace

DTensor Elementwise(std::string_view name, Function function,
                    std::initializer_list<TensorOrScalar> operands) {
  const OperationScope scope(name);
  const DType common = CommonDType(function, operands);
  if (common == DType::kBool && (function == Function::kNeg || function == Function::kSub))
    Fail("it needs numbers, not bool; Cast the tensor");
  ElementwiseCall call{function};
  absl::InlinedVector<DTensor, 3> inputs;
  unsigned may_be_partial = 0;
  // An addend might then become infinite where the value doesn't, or add up with others to NaN.
  bool may_overflow = function == Function::kDiv && operands.begin()[1].tensor() != nullptr;
  for (int i = 0; i < std::ssize(operands); ++i) {
    const TensorOrScalar& operand = operands.begin()[i];
    if (operand.tensor() == nullptr) {
      const float size = std::abs(static_cast<float>(operand.scalar().ToDouble()));
      const float factor = function == Function::kDiv ? 1 / size : size;
      may_overflow |= std::isinf(factor) || (common == DType::kF16 && factor > 1);
      call.constants[i] = IsComparison(function) && IsFloating(common)
                              ? RoundedTo(common, operand.scalar())
                              : operand.scalar();
      continue;
    }
    call.inputs[i] = static_cast<int>(inputs.size());
    inputs.push_back(*operand.tensor());
    const DType dtype = inputs.back().dtype();
    if (dtype == common && common != DType::kBool) may_be_partial |= 1 << i;
    may_overflow |= common == DType::kF16 && !IsFloating(dtype) && dtype != DType::kBool;
  }
  if (inputs.empty()) Fail("one operand must be a tensor");
  constexpr std::string_view kDims = "...,...,...->...";
  Operator op{.name = name,
              .rule = {std::string(kDims.substr(4 * (3 - inputs.size())))},
              .dtypes = {IsComparison(function) ? DType::kBool : common},
              .forward = std::ref(call)};
  if (std::ranges::any_of(inputs, &DTensor::requires_grad)) op.backward = call;
  for (const unsigned linear : LinearOperands(function)) {
    if ((linear & may_be_partial) != linear || may_overflow) continue;
    ShardingRule::Inputs& set = op.rule.linear_in.emplace_back();
    for (int i = 0; i < 3; ++i) {
      if ((linear >> i & 1) != 0) set.push_back(call.inputs[i]);
    }
  }
  return Apply(op, inputs);
}

}  // namespace ops

using math::Function;
using ops::Elementwise;

DTensor Add(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Add", Function::kAdd, {a, b});
}
DTensor Sub(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Sub", Function::kSub, {a, b});
}
DTensor Mul(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Mul", Function::kMul, {a, b});
}
DTensor Div(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Div", Function::kDiv, {a, b});
}
DTensor Pow(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Pow", Function::kPow, {a, b});
}
DTensor Maximum(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Maximum", Function::kMaximum, {a, b});
}
DTensor Minimum(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Minimum", Function::kMinimum, {a, b});
}
DTensor Neg(const DTensor& x) { return Elementwise("Neg", Function::kNeg, {x}); }
DTensor Abs(const DTensor& x) { return Elementwise("Abs", Function::kAbs, {x}); }
DTensor Exp(const DTensor& x) { return Elementwise("Exp", Function::kExp, {x}); }
DTensor Log(const DTensor& x) { return Elementwise("Log", Function::kLog, {x}); }
DTensor Sqrt(const DTensor& x) { return Elementwise("Sqrt", Function::kSqrt, {x}); }
DTensor Rsqrt(const DTensor& x) { return Elementwise("Rsqrt", Function::kRsqrt, {x}); }
DTensor Sin(const DTensor& x) { return Elementwise("Sin", Function::kSin, {x}); }
DTensor Cos(const DTensor& x) { return Elementwise("Cos", Function::kCos, {x}); }
DTensor Tanh(const DTensor& x) { return Elementwise("Tanh", Function::kTanh, {x}); }
DTensor Sigmoid(const DTensor& x) { return Elementwise("Sigmoid", Function::kSigmoid, {x}); }
DTensor Gelu(const DTensor& x) { return Elementwise("Gelu", Function::kGelu, {x}); }
DTensor GeluTanh(const DTensor& x) { return Elementwise("GeluTanh", Function::kGeluTanh, {x}); }
DTensor Silu(const DTensor& x) { return Elementwise("Silu", Function::kSilu, {x}); }
DTensor GatedSilu(const DTensor& gate, const DTensor& x) {
  return Elementwise("GatedSilu", Function::kGatedSilu, {gate, x});
}
DTensor Relu(const DTensor& x) { return Elementwise("Relu", Function::kRelu, {x}); }

DTensor Equal(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Equal", Function::kEqual, {a, b});
}
DTensor NotEqual(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("NotEqual", Function::kNotEqual, {a, b});
}
DTensor Less(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Less", Function::kLess, {a, b});
}
DTensor LessEqual(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("LessEqual", Function::kLessEqual, {a, b});
}
DTensor Greater(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("Greater", Function::kLess, {b, a});
}
DTensor GreaterEqual(TensorOrScalar a, TensorOrScalar b) {
  return Elementwise("GreaterEqual", Function::kLessEqual, {b, a});
}

DTensor Where(const DTensor& condition, TensorOrScalar a, TensorOrScalar b) {
  const OperationScope scope("Where");
  if (condition.dtype() != DType::kBool)
    ops::Fail("the condition is ", ToString(condition.dtype()), ", not bool");
  return Elementwise("Where", Function::kWhere, {condition, a, b});
}

DTensor Cast(const DTensor& x, DType dtype) {
  if (dtype == x.dtype()) return x;
  if (!x.has_scale()) return ops::Copied("Cast", x, dtype);
  const OperationScope scope("Cast");
  const bool is_direct = dtype == DType::kBF16 || dtype == DType::kF16;
  return Cast(ops::Dequantized(x, is_direct ? dtype : DType::kF32), dtype);
}

DTensor Clone(const DTensor& x) { return ops::Copied("Clone", x, x.dtype()); }

}  // namespace dtensor
