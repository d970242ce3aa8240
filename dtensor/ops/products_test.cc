// Each route that a matmul or attention may take, against plain loops.

#include <hwy/targets.h>

#include <cmath>
#include <random>

#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/tensor/internal/math/float8.h"
#include "dtensor/tensor/internal/math/math.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

// From -3 to 3, so that every sum is exact in f32. It is a view of a wider tensor.
Tensor SmallIntegers(World& world, Shape shape, DType dtype, bool is_transposed,
                     std::mt19937& random) {
  if (is_transposed) std::swap(shape[1], shape[2]);
  Floats values(shape[0] * shape[1] * (shape[2] + 1));
  for (float& value : values) value = static_cast<float>(random() % 7) - 3;
  const Tensor view = Tensor::FromVector({shape[0], shape[1], shape[2] + 1}, values)
                          .To(dtype)
                          .To(world.device())
                          .Slice(2, 1, shape[2] + 1);
  return is_transposed ? view.Transpose(1, 2) : view;
}

void CheckProduct(World& world, const Shape& sizes, std::mt19937& random) {
  const int64_t count = sizes[0], rows = sizes[1], depth = sizes[2], columns = sizes[3];
  const DType dtype = random() % 3 == 0 ? DType::kBF16 : DType::kF32;
  const Tensor a = SmallIntegers(world, {count, rows, depth}, dtype, random() % 3 == 0, random);
  const Tensor b = SmallIntegers(world, {count, depth, columns}, dtype, random() % 2 == 0, random);
  const Tensor out = SmallIntegers(world, {count, rows, columns}, DType::kF32, false, random);
  math::ProductOptions options{.accumulates = random() % 2 == 0};
  if (random() % 2 == 0)
    options.bias = SmallIntegers(world, {1, 1, columns}, dtype, false, random).View({columns});

  const Floats left = a.ToVector<float>(), right = b.ToVector<float>();
  const Floats bias = options.bias.defined() ? options.bias.ToVector<float>() : Floats(columns);
  Floats expected = options.accumulates ? out.ToVector<float>() : Floats(out.num_elements());
  for (int64_t row = 0; row < count * rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const float *of_a = &left[row * depth], *of_b = &right[row / rows * depth * columns + column];
      float sum = bias[column];
      for (int64_t i = 0; i < depth; ++i) sum += of_a[i] * of_b[i * columns];
      expected[row * columns + column] += sum;
    }
  }
  math::MatMul(out, a, b, options);
  EXPECT_TRUE(out.ToVector<float>() == expected) << ShapeToString(sizes) << " " << ToString(dtype);
}

TEST(Products, AreExactForThinTinyAndLargeMatricesOnEveryInstructionSet) {
  RunOptions options = EveryWay().back();
  options.world.compute_threads = 3;
  const auto body = [](World& world) {
    const ops::RankThreads threads(world);
    std::mt19937 random(world.size());
    const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
    const int64_t supported = hwy::SupportedTargets();
    for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE2}) {
      if ((supported & target) == 0) continue;
      hwy::SetSupportedTargetsForTest(target);
      for (int round = 0; round < 80; round += SweepStride()) {
        CheckProduct(world, {up_to(3), up_to(18), up_to(40), up_to(70)}, random);
        if (round % 10 == 0)
          CheckProduct(world, {up_to(2), up_to(4), up_to(30), 4000 + up_to(999)}, random);
        if (round % 20 == 0)
          CheckProduct(world, {1, 4 + up_to(9), 256 + up_to(9), 511 + up_to(9)}, random);
      }
    }
    hwy::SetSupportedTargetsForTest(0);
  };
  EXPECT_OK(TryOnRanks(1, body, options));
}

// Inputs this long are cut by batch, head and position.
TEST(Products, AttentionInBlocksMatchesItsFormula) {
  RunOptions options = EveryWay().back();
  options.world.compute_threads = 1;
  const auto body = [](World& world) {
    for (const int64_t length : {100, 200}) {
      std::mt19937 random(length);
      const auto input = [&](int64_t heads) {
        const Tensor values =
            SmallIntegers(world, {3 * heads, length, 4}, DType::kF32, false, random);
        return DTensor::Local(world, values.Reshape({3, heads, length, 4})).RequireGrad();
      };
      const std::vector<DTensor> inputs = {input(6), input(3), input(3)};
      const DTensor gradient = input(6).Detach(),
                    found = Attention(inputs[0], inputs[1], inputs[2]);
      Backward(found, gradient);

      Floats mask(length * length);
      for (int64_t i = 0; i < length * length; ++i)
        mask[i] = i % length > i / length ? -INFINITY : 0;
      std::vector<DTensor> copies = inputs;
      for (DTensor& x : copies) x = x.Detach().RequireGrad();
      const auto grouped = [&](int index) { return Reshape(copies[index], {3, 3, -1, length, 4}); };
      const DTensor scores = MatMul(grouped(0), Transpose(grouped(1), -1, -2)) / 2;
      const DTensor expected =
          Reshape(MatMul(Softmax(scores + LocalOf(world, {length, length}, mask)), grouped(2)),
                  found.shape());
      Backward(expected, gradient);
      EXPECT_TRUE(IsClose(found.local(), expected.local(), 1e-5));
      for (int i = 0; i < 3; ++i)
        EXPECT_TRUE(IsClose(inputs[i].grad()->local(), copies[i].grad()->local(), 1e-5));
    }
  };
  EXPECT_OK(TryOnRanks(1, body, options));
}

// Hopper's tensor cores keep 14 bits of the largest of 32 products and their running sum. So each
// of those 33 may lose 2^-13 of the largest, which is at most the sum of all the magnitudes.
TEST(Products, InFloat8StayWithinTheErrorOfTensorCores) {
  OnceOnRanks(1, [](World& world) {
    std::mt19937 random(world.size());
    const auto draw = [&](int64_t rows, int64_t columns, DType dtype) {
      Floats values(rows * columns);
      for (float& value : values) value = std::normal_distribution<float>(0, 8)(random);
      return Tensor::FromVector({rows, columns}, values).To(dtype);
    };
    const auto scale = [&](double value) {
      return Tensor::Full({}, value, DType::kF32, world.allocator());
    };
    for (const int64_t terms : {31, 32, 75, 300}) {
      for (const bool is_fast : {false, true}) {
        const Tensor a = draw(19, terms, is_fast ? DType::kE4M3 : DType::kE5M2);
        const Tensor b = draw(terms, 32, DType::kE4M3);
        const Tensor out = Tensor::Empty({19, 32}, DType::kF32, world.allocator());
        math::ScaledMatMul(out, {a.To(world.device()), scale(4)},
                           {b.To(world.device()), scale(0.5)}, {}, is_fast);
        const auto left = a.To(DType::kF64).ToVector<double>();
        const auto right = b.To(DType::kF64).ToVector<double>();
        const Floats found = out.ToVector<float>();
        const double unit = world.device().is_cpu() || terms < 32 ? 0x1p-24 : 0x1p-13;
        for (int64_t i = 0; i < std::ssize(found); ++i) {
          double sum = 0, magnitudes = 0;
          for (int64_t k = 0; k < terms; ++k) {
            const double product = left[i / 32 * terms + k] * right[k * 32 + i % 32] / 2;
            sum += product;
            magnitudes += std::abs(product);
          }
          const int64_t roundings = terms + terms / 32 + 1;
          ASSERT_NEAR(found[i], sum, static_cast<double>(roundings) * unit * magnitudes) << terms;
        }
      }
    }
  });
}

}  // namespace
}  // namespace dtensor::testing
