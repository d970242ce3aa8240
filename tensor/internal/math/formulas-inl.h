// Each Function and its derivatives, for CPUs and GPUs alike. See bodies-inl.h.

// These two propagate NaN.
DT_KERNEL Reals Larger(Reals a, Reals b) { return Select(a > b, a, Select(IsNan(a), a, b)); }
DT_KERNEL Reals Smaller(Reals a, Reals b) { return Select(a < b, a, Select(IsNan(a), a, b)); }

DT_KERNEL Reals Sigmoid(Reals x) { return 1.0f / (1.0f + Exp(-x)); }
DT_KERNEL Reals SiluSlope(Reals x) {
  const Reals sigmoid = Sigmoid(x);
  return sigmoid * (1.0f + x * (1.0f - sigmoid));
}

// The normal distribution up to x, given exp(-x² / 2). Abramowitz and Stegun's 7.1.26.
DT_KERNEL Reals NormalIntegral(Reals x, Reals bell) {
  const Reals t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * Abs(x));
  const Reals high_terms = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const Reals tail = 0.5f * bell * t * (0.254829592f + t * (-0.284496736f + t * high_terms));
  return Select(x < 0.0f, tail, 1.0f - tail);
}

// GELU's tanh form is x * Sigmoid(x * (kGeluLinear + kGeluCubic * x²)).
constexpr float kGeluLinear = 1.5957691216f;
constexpr float kGeluCubic = 0.044715f * kGeluLinear;

DT_KERNEL Reals Value(Function function, Reals a, Reals b, Reals c) {
  switch (function) {
    case Function::kCopy:
      return a;
    case Function::kNeg:
      return -a;
    case Function::kAbs:
      return Abs(a);
    case Function::kExp:
      return Exp(a);
    case Function::kLog:
      return Log(a);
    case Function::kSqrt:
      return Sqrt(a);
    case Function::kRsqrt:
      return 1.0f / Sqrt(a);
    case Function::kSin:
      return Sin(a);
    case Function::kCos:
      return Cos(a);
    case Function::kTanh:
      return Tanh(a);
    case Function::kSigmoid:
      return Sigmoid(a);
    case Function::kGelu:
      return a * NormalIntegral(a, Exp(-0.5f * a * a));
    case Function::kGeluTanh:
      return a * Sigmoid(a * (kGeluLinear + kGeluCubic * a * a));
    case Function::kSilu:
      return a * Sigmoid(a);
    case Function::kRelu:
      return Select(a < 0.0f, 0.0f, a);
    case Function::kAdd:
      return a + b;
    case Function::kSub:
      return a - b;
    case Function::kMul:
      return a * b;
    case Function::kDiv:
      return a / b;
    case Function::kPow:
      return Pow(a, b);
    case Function::kMaximum:
      return Larger(a, b);
    case Function::kMinimum:
      return Smaller(a, b);
    case Function::kEqual:
      return Select(a == b, 1.0f, 0.0f);
    case Function::kNotEqual:
      return Select(a == b, 0.0f, 1.0f);
    case Function::kLess:
      return Select(a < b, 1.0f, 0.0f);
    case Function::kLessEqual:
      return Select(a <= b, 1.0f, 0.0f);
    case Function::kGatedSilu:
      return a * Sigmoid(a) * b;
    case Function::kDivOrZero:
      return Select(b == 0.0f, 0.0f, a / b);
    case Function::kWhere:
      return Select(a == 0.0f, c, b);
    case Function::kMulAdd:
      return a * b + c;
    case Function::kScaleWhere:
      return Select(a == 0.0f, 0.0f, b * c);
    case Function::kNormal:
      return Sqrt(-2.0f * Log(1.0f - a)) * Cos(6.28318531f * b) * c;
  }
  return a;
}

// `g` times the derivative by a, b or c, as `by` is 0, 1 or 2. Kinks and ties are as in PyTorch.
DT_KERNEL Reals Gradient(Function function, int64_t by, Reals g, Reals a, Reals b, Reals c) {
  const Reals own = by == 0 ? a : b;
  const Reals other = by == 0 ? b : a;
  switch (function) {
    case Function::kNeg:
      return -g;
    case Function::kAbs:
      return Select(a > 0.0f, g, Select(a < 0.0f, -g, 0.0f));
    case Function::kExp:
      return g * Exp(a);
    case Function::kLog:
      return g / a;
    case Function::kSqrt:
      return 0.5f * g / Sqrt(a);
    case Function::kRsqrt:
      return -0.5f * g / (a * Sqrt(a));
    case Function::kSin:
      return g * Cos(a);
    case Function::kCos:
      return -g * Sin(a);
    case Function::kTanh: {
      const Reals tanh = Tanh(a);
      return g * (1.0f - tanh * tanh);
    }
    case Function::kSigmoid: {
      const Reals sigmoid = Sigmoid(a);
      return g * sigmoid * (1.0f - sigmoid);
    }
    case Function::kGelu: {
      const Reals bell = Exp(-0.5f * a * a);
      return g * (NormalIntegral(a, bell) + 0.39894228f * a * bell);
    }
    case Function::kGeluTanh: {
      const Reals sigmoid = Sigmoid(a * (kGeluLinear + kGeluCubic * a * a));
      return g * sigmoid * (1.0f + a * (1.0f - sigmoid) * (kGeluLinear + 3 * kGeluCubic * a * a));
    }
    case Function::kSilu:
      return g * SiluSlope(a);
    case Function::kRelu:
      return Select(a <= 0.0f, 0.0f, g);
    case Function::kSub:
      return by == 0 ? g : -g;
    case Function::kMul:
      return g * other;
    case Function::kDiv:
      return by == 0 ? g / b : -g * (a / b / b);
    case Function::kPow:
      if (by == 0) return Select(b == 0.0f, 0.0f, g * b * Pow(a, b - 1.0f));
      return g * Pow(a, b) * Log(Select(a == 0.0f, Select(b < 0.0f, a, 1.0f), a));
    case Function::kMaximum:
      return Select(own < other, 0.0f, Select(own == other, 0.5f * g, g));
    case Function::kMinimum:
      return Select(own > other, 0.0f, Select(own == other, 0.5f * g, g));
    case Function::kGatedSilu:
      return g * (by == 0 ? b * SiluSlope(a) : a * Sigmoid(a));
    case Function::kWhere:
      return by == 1 ? Select(a == 0.0f, 0.0f, g) : Select(a == 0.0f, g, 0.0f);
    case Function::kScaleWhere:
      return Select(a == 0.0f, 0.0f, g * c);
    default:
      return g;
  }
}

// Integers wrap.
DT_KERNEL int64_t IntegerValue(Function function, int64_t a, int64_t b, int64_t c) {
  const auto left = static_cast<uint64_t>(a);
  const auto right = static_cast<uint64_t>(b);
  switch (function) {
    case Function::kNeg:
      return static_cast<int64_t>(0 - left);
    case Function::kAbs:
      return a < 0 ? static_cast<int64_t>(0 - left) : a;
    case Function::kRelu:
      return a < 0 ? 0 : a;
    case Function::kAdd:
      return static_cast<int64_t>(left + right);
    case Function::kSub:
      return static_cast<int64_t>(left - right);
    case Function::kMul:
      return static_cast<int64_t>(left * right);
    case Function::kMaximum:
      return a > b ? a : b;
    case Function::kMinimum:
      return a < b ? a : b;
    case Function::kEqual:
      return a == b;
    case Function::kNotEqual:
      return a != b;
    case Function::kLess:
      return a < b;
    case Function::kLessEqual:
      return a <= b;
    case Function::kWhere:
      return a != 0 ? b : c;
    default:
      return a;
  }
}
