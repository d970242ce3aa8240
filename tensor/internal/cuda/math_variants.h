#pragma once

#include <cstddef>
#include <initializer_list>

#include "dtensor/tensor/internal/math/launch.h"

// The maths kernels that are compiled for a GPU. Every Kernel has a general one, which takes any
// dtypes and strides an element at a time. The usual cases also have one of their own, whose
// threads move 16 bytes with each access.
namespace dtensor::cuda {

inline constexpr int kAnyFunction = -1;

struct MathPattern {
  math::Kernel kernel;
  // A letter for each operand: 1 has one value in a row, and * is anything. The others are
  // contiguous: f is f32 and ? is bool. T is in turn f32, bf16 and f16, and 8 is e4m3 and e5m2.
  const char* operands;
  int function = kAnyFunction;
  // Whether it takes a list of launches.
  bool is_list = false;
};

struct MathVariant {
  math::Kernel kernel = {};
  math::OperandKinds operands = 0;
  int function = kAnyFunction;
  // The elements that a thread takes at a time.
  int width = 1;
  bool is_list = false;
};

namespace variant_table {

using enum math::Kernel;
using math::Function;

constexpr MathPattern Map(Function function, const char* operands) {
  return {kMap, operands, static_cast<int>(function)};
}
constexpr MathPattern Gradient(Function function, const char* operands) {
  return {kMapGradient, operands, static_cast<int>(function)};
}
constexpr MathPattern List(MathPattern pattern) {
  pattern.is_list = true;
  return pattern;
}

// The first that fits is taken. A kernel for one function needs fewer registers than one for all.
constexpr MathPattern kPatterns[] = {
    Map(Function::kCopy, "Tf11"),
    Map(Function::kCopy, "fT11"),
    Map(Function::kCopy, "8T11"),
    Map(Function::kCopy, "T811"),
    Map(Function::kAdd, "TTT1"),
    Map(Function::kAdd, "T1T1"),
    Map(Function::kAdd, "fTT1"),
    Map(Function::kAdd, "ffT1"),
    Map(Function::kAdd, "TfT1"),
    Map(Function::kMul, "TTT1"),
    Map(Function::kMul, "TT11"),
    Map(Function::kGatedSilu, "TTT1"),
    Map(Function::kLessEqual, "?1f1"),
    Map(Function::kScaleWhere, "T?T1"),
    Map(Function::kWhere, "T?T1"),
    {kMap, "TT11"},
    {kMap, "TTT1"},
    Gradient(Function::kGatedSilu, "TTT1T"),
    Gradient(Function::kMul, "TT11T"),
    Gradient(Function::kMul, "T1T1T"),
    Gradient(Function::kMul, "T111T"),
    Gradient(Function::kScaleWhere, "T?11T"),
    {kMapGradient, "TT11T"},
    {kMapGradient, "TTT1T"},
    {kFoldRow, "*T"},
    {kFoldStack, "fT"},
    {kFoldStack, "Tf"},
    {kSoftmax, "TfT"},
    {kSoftmaxGradient, "TTT"},
    {kAttentionWeights, "Tf1"},
    {kAttentionWeights, "Tff"},
    {kAttentionGradient, "TTf1"},
    {kNormalize, "T**TT1"},
    {kNormalize, "T**TTT"},
    {kNormalizeGradient, "Tf**TTT"},
    {kCrossEntropy, "***T"},
    {kCrossEntropyGradient, "TT"},
    {kRotate, "TTTTff"},
    {kGatherRows, "T*T"},
    {kScatterRows, "f*T"},
    {kTakeOverChanges, "fT"},
    {kQuantize, "8T1"},
    {kQuantize, "8Tf"},
    {kDequantize, "T81"},
    {kRescale, "Tf111"},
    {kRescale, "Tf11T"},
    {kRescale, "Tf1f1"},
    List({kAdamW, "TfffT"}),
    List({kAdamW, ""}),
    List({kSgd, "TfT1"}),
    List({kSgd, "TfTf"}),
    List({kSgd, ""}),
    List({kFoldRow, "*T"}),
    List({kFoldRow, ""}),
    List(Map(Function::kMul, "TT11")),
    List(Map(Function::kMul, "")),
};

struct Table {
  constexpr Table() {
    for (const MathPattern& pattern : kPatterns) {
      for (const math::Element real :
           {math::Element::kBF16, math::Element::kF32, math::Element::kF16}) {
        for (const math::Element float8 : {math::Element::kE4M3, math::Element::kE5M2})
          Add(pattern, real, float8);
      }
    }
    for (int kernel = 0; kernel <= static_cast<int>(kLast); ++kernel)
      Add({static_cast<math::Kernel>(kernel), ""}, {}, {});
  }

  constexpr void Add(const MathPattern& pattern, math::Element real, math::Element float8) {
    MathVariant variant{pattern.kernel, 0, pattern.function, 1, pattern.is_list};
    for (int i = 0; pattern.operands[i] != 0; ++i) {
      const char letter = pattern.operands[i];
      if (letter == '*') continue;
      const math::Element element = letter == 'T'   ? real
                                    : letter == '8' ? float8
                                    : letter == '?' ? math::Element::kBool
                                                    : math::Element::kF32;
      variant.operands |= (letter == '1' ? math::kOnePerRow : 1 + static_cast<uint32_t>(element))
                          << 4 * i;
      variant.width = letter == '8' || letter == '?' || variant.width == 16 ? 16 : 8;
    }
    // A kernel's patterns are listed together, and nvcc limits the steps of a constant expression.
    for (size_t i = size; i > 0 && variants[i - 1].kernel == variant.kernel; --i) {
      const MathVariant& old = variants[i - 1];
      if (old.operands == variant.operands && old.function == variant.function &&
          old.is_list == variant.is_list)
        return;
    }
    variants[size++] = variant;
  }

  MathVariant variants[256] = {};
  size_t size = 0;
};

}  // namespace variant_table

inline constexpr variant_table::Table kMathVariants;

}  // namespace dtensor::cuda
