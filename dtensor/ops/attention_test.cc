// Attention over many tiles and ranks, against dense arithmetic. The sweep holds small cases to
// PyTorch.

#include <cmath>
#include <random>

#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/operator.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/dtensor/trace.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

struct DenseAttention {
  // Widths that aren't given are random.
  DenseAttention(int seed, int64_t most_keys, std::optional<std::pair<int, int>> widths = {}) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    keys = 1 + below(most_keys);
    queries = seed % 4 == 3 ? 1 + below(keys) : keys;
    width = 1 + below(most_keys / 8);
    value_width = 1 + below(most_keys / 8);
    if (widths) std::tie(width, value_width) = *widths;
    causal = below(4) != 0;
    window = below(2) * below(keys);
    for (int64_t i = 0; i < kBatch * keys; ++i) mask.push_back(seed % 3 != 0 || below(3) != 0);
    for (int64_t i = 0; i < kBatch * 2; ++i) lengths.push_back(seed % 2 * below(keys / 2 + 1));
    for (const Shape& shape :
         {Shape{kBatch, kHeads, queries, width}, Shape{kBatch, 1, keys, width},
          Shape{kBatch, 1, keys, value_width}, Shape{kBatch, kHeads, queries, value_width}}) {
      Floats values(NumElements(shape));
      for (float& value : values) value = static_cast<float>(below(65) - 32) / 16;
      given.push_back(Tensor::FromVector(shape, values));
      expected.push_back(Tensor::Zeros(shape, DType::kF64));
    }
    for (int64_t row = 0; row < kBatch * kHeads * queries; ++row) AddRow(row);
  }

  bool Sees(int64_t batch, int64_t at, int64_t key) const {
    const auto sequence = [&](int64_t place) {
      return (place >= lengths[2 * batch]) + (place >= lengths[2 * batch] + lengths[2 * batch + 1]);
    };
    return mask[batch * keys + key] != 0 && sequence(at) == sequence(key) &&
           (!causal || key <= at) && (window == 0 || std::abs(at - key) < window);
  }

  void AddRow(int64_t row) {
    const int64_t batch = row / kHeads / queries;
    const float *q = given[0].data<float>() + row * width,
                *k = given[1].data<float>() + batch * keys * width,
                *v = given[2].data<float>() + batch * keys * value_width,
                *g = given[3].data<float>() + row * value_width;
    double *of_q = expected[0].data<double>() + row * width,
           *of_k = expected[1].data<double>() + batch * keys * width,
           *of_v = expected[2].data<double>() + batch * keys * value_width,
           *out = expected[3].data<double>() + row * value_width;
    const double scale = 1 / std::sqrt(width);
    std::vector<double> weights(keys), slopes(keys);
    double sum = 0, mean = 0;
    for (int64_t key = 0; key < keys; ++key) {
      if (!Sees(batch, keys - queries + row % queries, key)) continue;
      sum += weights[key] =
          std::exp(scale * std::inner_product(q, q + width, k + key * width, 0.0));
      slopes[key] = std::inner_product(g, g + value_width, v + key * value_width, 0.0);
      mean += weights[key] * slopes[key];
    }
    for (int64_t key = 0; key < keys; ++key) {
      if (weights[key] == 0) continue;
      const double weight = weights[key] / sum, slope = weight * (slopes[key] - mean / sum) * scale;
      for (int64_t i = 0; i < value_width; ++i) {
        out[i] += weight * v[key * value_width + i];
        of_v[key * value_width + i] += weight * g[i];
      }
      for (int64_t i = 0; i < width; ++i) {
        of_q[i] += slope * k[key * width + i];
        of_k[key * width + i] += slope * q[i];
      }
    }
  }

  void Check(World& world, const Layout& layout, DType dtype) const {
    const Layout whole = OrThrow(
        Layout::Create(layout.mesh(), std::vector<Placement>(layout.mesh().ndim(), Replicate{})));
    std::vector<DTensor> x;
    x.reserve(given.size());
    for (const Tensor& tensor : given)
      x.push_back(OrThrow(DTensor::FromWhole(world, tensor.To(dtype), layout)).RequireGrad());
    const DTensor y = Attention(
        x[0], x[1], x[2],
        {.causal = causal,
         .window = window,
         .padding_mask =
             OrThrow(DTensor::FromWhole(world, Tensor::FromVector({kBatch, keys}, mask), whole)),
         .sequence_lengths =
             OrThrow(DTensor::FromWhole(world, Tensor::FromVector({kBatch, 2}, lengths), whole))});
    Backward(y, x[3].Detach());
    // A few roundings of the largest element, as in the sweep.
    const double tolerance = dtype == DType::kF32   ? 0x1p-18
                             : dtype == DType::kF16 ? 0x1p-9
                                                    : 0x1p-6;
    EXPECT_TRUE(IsClose(y, expected[3], tolerance, 1));
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(IsClose(*x[i].grad(), expected[i], tolerance, 1)) << i;
  }

  static constexpr int64_t kBatch = 2;
  static constexpr int64_t kHeads = 2;

  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t value_width;
  bool causal;
  int64_t window;
  std::vector<int32_t> mask;
  std::vector<int64_t> lengths;
  // Queries, keys, values and the result's gradient; their gradients, and the result.
  std::vector<Tensor> given;
  std::vector<Tensor> expected;
};

Layout ByPositions(std::string_view mesh_text, SplitRule split) {
  const DeviceMesh mesh = OrThrow(DeviceMesh::Parse(mesh_text));
  std::vector<Placement> placements(mesh.ndim(), Shard{2});
  placements[0] = Shard{2, split};
  return OrThrow(Layout::Create(mesh, placements));
}

TEST(Attention, MatchesDenseArithmeticWithAnyMaskAndCut) {
  const int64_t most_keys = TestBackend::Current().backend == Backend::kNccl ? 40 : 330;
  const Layout layouts[] = {
      L("cp=1:R"), ByPositions("cp=2", SplitRule::kZigzag), ByPositions("cp=3", SplitRule::kChunk),
      ByPositions("cp=2,tp=2", SplitRule::kZigzag), ByPositions("cp=4", SplitRule::kZigzag)};
  for (int seed = 0; seed < 21; seed += SweepStride()) {
    const DenseAttention dense(seed, seed % 5 == 4 ? 9 : most_keys);
    RunOptions options = EveryWay().back();
    options.world.compute_threads = 1 + seed % 3;
    const auto body = [&](World& world) {
      SCOPED_TRACE(seed);
      for (const Layout& layout : layouts) {
        SCOPED_TRACE(layout.ToString());
        dense.Check(world, layout, seed % 7 == 1 ? DType::kBF16 : DType::kF32);
      }
    };
    EXPECT_OK(TryOnRanks(4, body, options));
  }
}

// A GPU has fused kernels for all but the last of these widths.
TEST(Attention, In16BitsMatchesDenseArithmeticAtTheWidthsOfRealHeads) {
  constexpr std::pair<int, int> kWidths[] = {{64, 64}, {128, 128}, {8, 24}, {96, 40}, {136, 64}};
  OnceOnRanks(2, [&](World& world) {
    for (int seed = 0; seed < 24; seed += kSweepStride) {
      SCOPED_TRACE(seed);
      const DenseAttention dense(seed, 270, kWidths[seed % 5]);
      for (const Layout& layout : {L("cp=1:R"), ByPositions("cp=2", SplitRule::kZigzag)})
        dense.Check(world, layout, seed / 5 % 2 == 0 ? DType::kBF16 : DType::kF16);
    }
  });
}

TEST(Attention, PassesKeysAroundInPartsAndRotaryKeepsTheirCut) {
  OnceOnRanks(2, [](World& world) {
    const Layout zigzag = ByPositions("cp=2", SplitRule::kZigzag);
    const DTensor x = OrThrow(DTensor::Full(world, {1, 1, 16, 2}, 1, DType::kF32, zigzag));
    const StrictScope strict;
    const Trace trace(world);
    EXPECT_EQ(Attention(Rotary(x), Rotary(x), x).layout(), zigzag);
    ASSERT_EQ(trace.records().size(), 2);
    // Each has half of the other rank's keys and values.
    for (const Trace::Record& record : trace.records())
      EXPECT_EQ(record.bytes_received, 4 * 2 * 2 * sizeof(float));
  });
}

TEST(Attention, GivesNanForNanAndRefusesMasksThatDontFit) {
  OnceOnRanks(2, [](World& world) {
    const auto full = [&](DimsView shape, Scalar value, DType dtype) {
      return OrThrow(DTensor::Full(world, shape, value, dtype, L("tp=2:R")));
    };
    const DTensor x = full({2, 1, 20, 2}, 1, DType::kF32);
    for (const DTensor& ones : {x, full({2, 1, 20, 8}, 1, DType::kBF16)})
      EXPECT_TRUE(std::isnan(Item(Max(Attention(ones, ones * NAN, ones)))));
    const auto fails = [&](const AttentionOptions& options) {
      return FailureOf([&] { Attention(x, x, x, options); });
    };
    EXPECT_TRUE(FailsWith(fails({.window = -1}), "the window is -1"));
    EXPECT_TRUE(
        FailsWith(fails({.padding_mask = full({2, 20}, 1, DType::kF32)}), "must be integers"));
    EXPECT_TRUE(FailsWith(fails({.padding_mask = full({2, 19}, 1, DType::kBool)}),
                          "19 positions for 20 keys"));
    EXPECT_TRUE(FailsWith(fails({.padding_mask = full({3, 20}, 1, DType::kBool)}),
                          "a row for each of the batch"));
    EXPECT_TRUE(FailsWith(fails({.sequence_lengths = full({3}, 7, DType::kI32)}),
                          "7 doesn't fit after position 14"));
    EXPECT_TRUE(FailsWith(fails({.sequence_lengths = full({1}, -1, DType::kI32)}), "length -1"));
    EXPECT_TRUE(
        ThrowsWith([&] { Rotary(x, {.positions = full({3, 20}, 0, DType::kI64)}); }, "don't fit"));
  });
}

TEST(Sorting, PutsNanLastAndSendsOnlyCandidates) {
  OnceOnRanks(2, [](World& world) {
    const DTensor x =
        Spread(world, "tp=2:S(0)", {8}, {0, NAN, -INFINITY, -0.0f, 3, INFINITY, -NAN, -1});
    EXPECT_EQ(ValuesOf(Sort(x).indices), (Floats{2, 7, 0, 3, 4, 5, 1, 6}));
    EXPECT_EQ(ValuesOf(TopK(x, 3).indices), (Floats{1, 6, 5}));
    EXPECT_TRUE(ThrowsWith([&] { TopK(x, 9); }, "k is 9"));
    const DTensor wide = OrThrow(DTensor::Zeros(world, {4000}, DType::kF32, L("tp=2:S(0)")));
    const int64_t before = world.stats().bytes_received;
    TopK(wide, 2);
    EXPECT_LT(world.stats().bytes_received - before, 100);
    const DTensor outside =
        OrThrow(DTensor::FromLocal(world, Tensor::Full({1}, 8, DType::kI64), L("tp=2:R"), {1}));
    EXPECT_TRUE(
        ThrowsWith([&] { Gather(x, 0, outside); }, "the index 8 is outside a dim of size 8"));
  });
}

}  // namespace
}  // namespace dtensor::testing
