#pragma once

#include <cstdint>

// One run of a maths kernel, as plain data for a CPU or a GPU. Every kernel works on rows: a group
// of lanes takes one row of each operand. nvcc reads this file, so it includes nothing heavy.
namespace dtensor::math {

inline constexpr int kOuterDims = 4;
inline constexpr int kMostOperands = 7;

// The dtypes in the order of DType, and two kinds of operand that have no memory.
enum class Element : uint8_t {
  kF64,
  kF32,
  kF16,
  kBF16,
  kE4M3,
  kE5M2,
  kI64,
  kI32,
  kI16,
  kI8,
  kU8,
  kBool,
  // An element's address is its value: an index, or with no strides a constant.
  kCounter,
  // The address holds the bits of a double.
  kReal,
};

// Functions of up to three elements, a, b and c.
enum class Function : uint8_t {
  kCopy,
  kNeg,
  kAbs,
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kSin,
  kCos,
  kTanh,
  kSigmoid,
  kGelu,
  kGeluTanh,
  kSilu,
  kRelu,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMaximum,
  kMinimum,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGatedSilu,   // Silu(a) * b.
  kDivOrZero,   // 0 where b is.
  kWhere,       // a ? b : c.
  kMulAdd,      // a * b + c.
  kScaleWhere,  // a ? b * c : 0.
  kNormal,      // A normal value of deviation c, from the uniform values a and b.
};

enum class Fold : uint8_t { kSum, kSumOfSquares, kMax, kMin, kMagnitude };

// bodies-inl.h gives the operands of each.
enum class Kernel : uint8_t {
  kMap,
  kMapIntegers,
  kMapGradient,
  kFoldRow,
  kFoldStack,
  kFoldIntegers,
  kFirstMatch,
  kSoftmax,
  kSoftmaxGradient,
  kAttentionWeights,
  kAttentionGradient,
  kNormalize,
  kNormalizeGradient,
  kCrossEntropy,
  kCrossEntropyGradient,
  kRotate,
  kGatherRows,
  kScatterRows,
  kGather,
  kScatterAdd,
  kUniform,
  kTakeOverChanges,
  kAdamW,
  kSgd,
  kScaleOfAmax,
  kQuantize,
  kDequantize,
  kRescale,
  // Only a GPU has these. See cuda/gpu_bodies.h.
  kConvert,
  kSortIds,
  kMergeRuns,
  kCheckIds,
  kLast = kCheckIds,
};

inline constexpr int kSharedKernels = static_cast<int>(Kernel::kConvert);

// Whether a row's elements don't depend on each other, so that several tasks may share it.
constexpr bool IsElementwise(Kernel kernel) {
  switch (kernel) {
    case Kernel::kFoldRow:
    case Kernel::kFoldIntegers:
    case Kernel::kFirstMatch:
    case Kernel::kSoftmax:
    case Kernel::kSoftmaxGradient:
    case Kernel::kAttentionWeights:
    case Kernel::kScatterAdd:
    case Kernel::kNormalize:
    case Kernel::kNormalizeGradient:
    case Kernel::kCrossEntropy:
    case Kernel::kCrossEntropyGradient:
    case Kernel::kSortIds:
      return false;
    default:
      return true;
  }
}

// Whether a task loops over a stack, and so has much to do for each element.
constexpr bool SumsAStack(Kernel kernel) {
  return kernel == Kernel::kFoldStack || kernel == Kernel::kScatterRows;
}

// Strides are in bytes.
struct Operand {
  int64_t address;
  int64_t step;
  int64_t strides[kOuterDims];
  // A stack has this many rows where other operands have one.
  int64_t depth;
  int64_t depth_stride;
  Element element;
};

struct Launch {
  Kernel kernel;
  Function function;
  Fold fold;
  int32_t operand_count;
  int32_t outer_dims;
  // Innermost first.
  int64_t sizes[kOuterDims];
  int64_t length;
  // Of an elementwise kernel's row, a task takes only this many elements.
  int64_t task_length;
  int64_t tasks_per_row;
  int64_t tasks;
  // In a list of launches that run as one, the tasks of those before it.
  int64_t first_task;
  int64_t integer;
  float reals[6];
  Operand operands[kMostOperands];
};

// What a GPU kernel knows of its operands when it is compiled, which removes its tests of dtypes.
// Each has four bits: one of these two, or 1 + the Element of a contiguous row.
using OperandKinds = uint32_t;
inline constexpr OperandKinds kAnyOperand = 0;
inline constexpr OperandKinds kOnePerRow = 15;

}  // namespace dtensor::math
