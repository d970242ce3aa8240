// The GPU's maths kernels, beside the CPU's, which the operators' tests hold to PyTorch.

#include "dtensor/tensor/internal/math/math.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <random>
#include <span>

#include "dtensor/tensor/internal/cuda/math_variants.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

using math::Kernel;

// A letter for each operand: r is a row, p one of positive values, z one of zeros, e one whose sums
// are exact in any order, and s a stack of rows. Of those with one value for each row, c is
// positive, i an id, v a count of the row's elements, and n a constant 5. Null for the kernels that
// have no variant, or a test of their own.
const char* OperandsOf(Kernel kernel) {
  switch (kernel) {
    case Kernel::kMap:
      return "rppp";
    case Kernel::kMapGradient:
      return "rpppr";
    case Kernel::kFoldRow:
      return "ce";
    case Kernel::kFoldStack:
      return "rs";
    case Kernel::kAttentionWeights:
      return "rrzivcc";
    case Kernel::kAttentionGradient:
      return "rrrc";
    case Kernel::kSoftmaxGradient:
      return "ree";
    case Kernel::kSoftmax:
    case Kernel::kQuantize:
    case Kernel::kDequantize:
      return "rrr";
    case Kernel::kNormalize:
      return "rccrrr";
    case Kernel::kNormalizeGradient:
      return "rrccrrr";
    case Kernel::kCrossEntropy:
      return "cccrinn";
    case Kernel::kCrossEntropyGradient:
      return "rriccc";
    case Kernel::kRotate:
      return "rrrrrr";
    case Kernel::kGatherRows:
      return "risn";
    case Kernel::kTakeOverChanges:
      return "rr";
    case Kernel::kAdamW:
      return "rrrpr";
    case Kernel::kSgd:
      return "rrrr";
    case Kernel::kRescale:
      return "rrrrr";
    default:
      return nullptr;
  }
}

Tensor RandomReals(std::mt19937& random, DimsView shape, DType dtype, float least, float most) {
  std::vector<float> values(NumElements(shape));
  for (float& value : values) value = std::uniform_real_distribution(least, most)(random);
  return Tensor::FromVector(shape, values).To(dtype);
}

// A long sum that cancels keeps the roundings of its partial sums, which depend on the vectors'
// width. These values, and their products, have too few bits to be rounded.
Tensor RandomSixtyFourths(std::mt19937& random, DimsView shape, DType dtype) {
  std::vector<float> values(NumElements(shape));
  for (float& value : values) value = static_cast<float>(random() % 257) / 64 - 2;
  return Tensor::FromVector(shape, values).To(dtype);
}

struct Case {
  int64_t rows;
  int64_t length;
  // Of each row, in elements.
  int64_t offset;
};

// Runs the kernel on tensors of the variant's dtypes, and returns them all.
std::vector<Tensor> RunCase(const cuda::MathVariant& variant, const Case& test, int seed,
                            Allocator& allocator) {
  std::mt19937 random(seed);
  const std::string_view letters = OperandsOf(variant.kernel);
  std::vector<Tensor> operands;
  operands.reserve(letters.size());
  math::Launcher launcher(variant.kernel, {test.rows, test.length});
  for (int i = 0; i < std::ssize(letters); ++i) {
    const char letter = letters[i];
    const math::OperandKinds kind = variant.operands >> 4 * i & 15;
    const bool is_column =
        kind == math::kOnePerRow || std::string_view("civn").find(letter) != std::string_view::npos;
    DType dtype =
        kind == math::kAnyOperand || is_column ? DType::kF32 : static_cast<DType>(kind - 1);
    if (variant.kernel == Kernel::kQuantize && i == 0 && variant.width == 1) dtype = DType::kE4M3;
    if (variant.kernel == Kernel::kDequantize && i == 1 && variant.width == 1) dtype = DType::kE5M2;
    Shape shape = {test.rows, is_column ? 1 : test.offset + test.length};
    if (letter == 's') shape.insert(shape.begin(), 5);
    Tensor values = RandomReals(random, shape, dtype, letter == 'r' || letter == 's' ? -2 : 0.5, 2);
    if (dtype == DType::kBool) values = RandomReals(random, shape, DType::kI8, 0, 2).To(dtype);
    if (letter == 'i') values = RandomReals(random, shape, DType::kI32, 0, 5);
    if (letter == 'v')
      values = RandomReals(random, shape, DType::kI32, 1, static_cast<float>(test.length));
    if (letter == 'e') values = RandomSixtyFourths(random, shape, dtype);
    if (letter == 'z') values.Fill(0);
    if (letter == 'n') values = Tensor::Full(shape, 5, DType::kI64);
    values = values.Clone(allocator);
    operands.push_back(is_column ? values
                                 : values.Slice(-1, test.offset, test.offset + test.length));
    letter == 's' ? launcher.AddStack(operands.back()) : launcher.Add(operands.back());
  }
  const int function = variant.function != cuda::kAnyFunction
                           ? variant.function
                           : seed % (static_cast<int>(math::Function::kMinimum) + 1);
  const bool has_buffer = (variant.operands >> 12 & 15) != math::kOnePerRow;
  launcher.With(static_cast<math::Function>(function))
      .With(static_cast<math::Fold>(seed % 5))
      .WithInteger(variant.kernel == Kernel::kSgd ? has_buffer : seed % 2)
      .WithReals({0.75, 0.125, 0.25, 0.5, 1.5, 0.25});
  math::Batch batch;
  variant.is_list ? launcher.RunIn(batch) : launcher.Run();
  batch.Run();
  return operands;
}

// Both sides work in f32, with other orders of sums and other exponentials, which costs a few
// roundings of the largest term. That may tip the one rounding to the dtype.
::testing::AssertionResult AreClose(const Tensor& found, const Tensor& expected) {
  const DType dtype = expected.dtype();
  const float step = dtype == DType::kBF16 ? 0x1p-7f : dtype == DType::kF16 ? 0x1p-10f : 0;
  const std::vector<float> values = found.ToVector<float>(), wanted = expected.ToVector<float>();
  for (size_t i = 0; i < values.size(); ++i) {
    const float size = std::abs(wanted[i]);
    if (values[i] == wanted[i]) continue;
    if (std::abs(values[i] - wanted[i]) <= step * size + 0x1p-18f * (size + 8)) continue;
    return ::testing::AssertionFailure() << values[i] << " is not " << wanted[i] << " at " << i;
  }
  return ::testing::AssertionSuccess();
}

TEST(GpuMath, EveryVariantOfAKernelMatchesTheCpu) {
  // Rows that share a warp, that take it several steps, that are split, and that are not aligned.
  constexpr Case kCases[] = {{5, 48, 16}, {2, 1040, 0}, {1, 1031, 0}, {3, 16, 1}};
  OnRanks(1, [&](World& world) {
    int seed = 0;
    for (const cuda::MathVariant& variant :
         std::span(cuda::kMathVariants.variants, cuda::kMathVariants.size)) {
      if (OperandsOf(variant.kernel) == nullptr) continue;
      for (const Case& test : kCases) {
        const std::vector<Tensor> found = RunCase(variant, test, ++seed, world.allocator());
        const std::vector<Tensor> expected = RunCase(variant, test, seed, HeapAllocator());
        for (size_t i = 0; i < found.size(); ++i) {
          ASSERT_TRUE(AreClose(found[i], expected[i]))
              << "variant " << &variant - cuda::kMathVariants.variants << ", operand " << i
              << ", seed " << seed;
        }
      }
    }
  });
}

TEST(GpuMath, ConvertsBetweenAllDTypesAsAScalarIsStored) {
  std::vector<double> edges = {0,      -0.0,    1,     -1,       448,       464,   465,
                               57344,  61439,   61440, -61440,   65519,     65520, 3.5e38,
                               0x1p63, -0x1p63, 1e-50, INFINITY, -INFINITY, NAN};
  // Ties of each narrow float, and values that rounding to f32 would make ties.
  for (int bits = 3; bits <= 25; ++bits) {
    for (const double scale : {1.0, -0x1p40, 0x1p-15, 0x1p-7}) {
      for (const double nudge : {0.0, 0x1p-38, -0x1p-38})
        edges.push_back(scale * (1 + std::ldexp(1, -bits) + nudge));
    }
  }
  edges.resize(1100, 2.75);
  OnRanks(1, [&](World& world) {
    for (const DType from : kAllDTypes) {
      const Tensor source = Tensor::FromVector({std::ssize(edges)}, edges).To(from);
      for (const DType to : kAllDTypes) {
        const Tensor found = source.To(world.device()).To(to).To(Device::Cpu());
        for (int64_t i = 0; i < source.size(0); ++i) {
          int64_t expected = 0;
          source.At({i}).Store(to, &expected);
          if (std::isnan(found.At({i}).ToDouble()) && std::isnan(source.At({i}).ToDouble()))
            continue;
          ASSERT_EQ(std::memcmp(found.bytes() + i * SizeOf(to), &expected, SizeOf(to)), 0)
              << source.At({i}).ToString() << " from " << ToString(from) << " to " << ToString(to);
        }
      }
    }
  });
}

TEST(GpuMath, ScattersRowsInTheOrderOfTheirTokens) {
  // The last is more than are sorted at once.
  const std::pair<int64_t, int64_t> sizes[] = {
      {70, 264}, {33, 5}, {kSweepStride == 1 ? 8200 : 1, 8}};
  OnRanks(1, [&](World& world) {
    for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF16}) {
      for (const auto& [tokens, width] : std::span(sizes, dtype == DType::kF32 ? 3 : 2)) {
        std::mt19937 random(tokens);
        const Tensor ids = RandomReals(random, {tokens, 1}, DType::kI16, 0, 12);
        const Tensor rows = RandomReals(random, {tokens, width}, dtype, -1, 1);
        std::vector<float> expected(7 * width, 1);
        for (int64_t token = 0; token < tokens; ++token) {
          const int64_t row = ids.At({token, 0}).ToInteger() - 3;
          for (int64_t i = 0; row >= 0 && row < 7 && i < width; ++i)
            expected[row * width + i] += static_cast<float>(rows.At({token, i}).ToDouble());
        }
        for (Allocator* allocator : {&world.allocator(), &HeapAllocator()}) {
          const Tensor table = Tensor::Full({7, width}, 1, DType::kF32, *allocator);
          math::ScatterRows(table, ids.Clone(*allocator), rows.Clone(*allocator), 3);
          EXPECT_EQ(table.ToVector<float>(), expected);
        }
      }
    }
  });
}

TEST(GpuMath, AnIdOutsideTheVocabularyGivesNan) {
  OnRanks(1, [](World& world) {
    // This rank has ids 1 and 2, of 4.
    const Tensor ids =
        Tensor::FromVector<int64_t>({5, 1}, {2, 3, 4, -1, INT64_MIN}, world.allocator());
    const Tensor table = Tensor::Full({2, 8}, 7, DType::kF32, world.allocator());
    const Tensor rows = Tensor::Empty({5, 8}, DType::kF32, world.allocator());
    math::Launcher(Kernel::kGatherRows, rows.shape())
        .Add({rows, ids})
        .AddStack(table)
        .Add(4)
        .WithInteger(1)
        .Run();
    const auto nan = ::testing::IsNan();
    EXPECT_THAT(rows.Slice(1, 7, 8).ToVector<float>(), ::testing::ElementsAre(7, 0, nan, nan, nan));
    const auto column = [&](int at) { return rows.Slice(1, at, at + 1); };
    math::Launcher(Kernel::kCrossEntropy, {5, 2})
        .Add({column(0), column(1), column(2), table.Slice(0, 0, 1).Slice(1, 0, 2), ids, 4, -1})
        .WithInteger(1)
        .Run();
    EXPECT_THAT(column(1).ToVector<float>(), ::testing::ElementsAre(2, 2, nan, 2, nan));
  });
}

TEST(GpuMath, SumsTheSquaresOfManyTensors) {
  OnRanks(1, [](World& world) {
    std::vector<Tensor> tensors;
    double expected = 0;
    for (const int64_t size : {0, 1, 4096, 4104, 3 * 4096 + 5}) {
      for (const DType dtype : {DType::kF32, DType::kBF16}) {
        const int value = 1 + static_cast<int>(tensors.size());
        tensors.push_back(Tensor::Full({size, 2}, value, dtype, world.allocator()).Transpose(0, 1));
        expected += static_cast<double>(2 * size * value * value);
      }
    }
    EXPECT_EQ(math::SumOfSquares(tensors, world.allocator()).At({}).ToDouble(), expected);
    EXPECT_EQ(math::SumOfSquares({}, world.allocator()).At({}).ToDouble(), 0);
  });
}

}  // namespace
}  // namespace dtensor::testing
