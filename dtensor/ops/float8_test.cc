#include "dtensor/dtensor/ops/float8.h"

#include <hwy/targets.h>

#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/local.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/dtensor/trace.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

using Codes = std::vector<uint8_t>;
constexpr DType kFloat8s[] = {DType::kE4M3, DType::kE5M2};

const Tensor& FromTorchao(DType dtype, std::string_view name) {
  return Fixtures("float8").at(absl::StrCat(ToString(dtype), ".", name));
}

Codes CodesOf(const DTensor& x) {
  const Tensor payload = OrThrow(x.payload().FullTensor()).To(Device::Cpu()).Contiguous();
  const auto* bytes = reinterpret_cast<const uint8_t*>(payload.bytes());
  return {bytes, bytes + payload.num_elements()};
}

// 0, 1, 2 and so on, as the bits of `dtype`.
template <typename Bits>
Tensor EveryValue(DType dtype) {
  Tensor all = Tensor::Empty({int64_t{1} << 8 * sizeof(Bits)}, dtype);
  for (int64_t i = 0; i < all.size(0); ++i)
    reinterpret_cast<Bits*>(all.bytes())[i] = static_cast<Bits>(i);
  return all;
}

TEST(Float8, CastsAndWidensAsPyTorchBitForBit) {
  OnceOnRanks(1, [](World& world) {
    const DTensor one = LocalOf(world, {}, {1});
    for (const DType dtype : kFloat8s) {
      const auto cast = [&](const Tensor& x) {
        return CodesOf(ToFloat8(DTensor::Local(world, x), one, {dtype}));
      };
      Codes expected;
      const Codes codes = FromTorchao(dtype, "bf16_codes").ToVector<uint8_t>();
      const auto counts = FromTorchao(dtype, "bf16_counts").ToVector<int64_t>();
      for (size_t i = 0; i < codes.size(); ++i)
        expected.insert(expected.end(), counts[i], codes[i]);
      const Tensor all = EveryValue<uint16_t>(DType::kBF16);
      // A GPU's multiplication gives every NaN the same sign.
      if (!world.device().is_cpu()) std::ranges::replace(expected, 0xff, 0x7f);
      EXPECT_EQ(cast(all), expected);
      // Strided, and shorter than a vector.
      EXPECT_EQ(cast(all.View({8, 8192}).Slice(1, 8191, 8192))[1], expected[16383]);
      EXPECT_EQ(cast(FromTorchao(dtype, "boundaries")),
                FromTorchao(dtype, "boundary_codes").ToVector<uint8_t>());
      const DTensor every = Float8FromParts(DTensor::Local(world, EveryValue<uint8_t>(dtype)), one,
                                            DType::kF32, {dtype});
      // The baseline has no instruction for it.
      for (const int64_t targets : {int64_t{HWY_STATIC_TARGET}, int64_t{0}}) {
        hwy::SetSupportedTargetsForTest(targets);
        EXPECT_TRUE(IsClose(FromFloat8(every), FromTorchao(dtype, "widened"), 0));
        EXPECT_TRUE(IsClose(Cast(every, DType::kBF16), FromTorchao(dtype, "widened"), 0));
      }
    }
  });
}

TEST(Float8, HasTheScalesOfTorchao) {
  OnceOnRanks(1, [](World& world) {
    for (const DType dtype : kFloat8s) {
      const DTensor rows = Reshape(-DTensor::Local(world, FromTorchao(dtype, "amaxes")), {-1, 1});
      for (const bool rounds : {false, true}) {
        const DTensor cast = ToFloat8(
            rows, {.dtype = dtype, .scaling = Float8Scaling::kRow, .power_of_two_scales = rounds});
        EXPECT_TRUE(IsClose(Reshape(cast.scale(), {-1}),
                            FromTorchao(dtype, rounds ? "power_of_two_scales" : "scales"), 0));
      }
    }
  });
}

TEST(Float8, TakesItsAmaxFromEveryShard) {
  OnRanks(4, [](World& world) {
    const DTensor grid = ToFloat8(Spread(world, "a=2,b=2:S(0),S(1)", {2, 2}, {1, -2, 0.5, -7}));
    EXPECT_EQ(grid.scale().local().ToVector<float>(), Floats{64});
    EXPECT_EQ(ValuesOf(grid.payload()), (Floats{64, -128, 32, -448}));
    const DTensor uneven = ToFloat8(Spread(world, "tp=4:S(0)", {2}, {1, -7}));
    EXPECT_EQ(uneven.scale().local().ToVector<float>(), Floats{64});
    EXPECT_EQ(ValuesOf(uneven.payload()), (Floats{64, -448}));
    const DTensor zeros = ToFloat8(Spread(world, "tp=4:S(0)", {2}, {0, 0}));
    EXPECT_TRUE(std::isnormal(Item(zeros.scale())) && Item(zeros.scale()) > 0);
    EXPECT_EQ(ValuesOf(FromFloat8(zeros)), (Floats{0, 0}));
    for (const Floats& values : {Floats{1, NAN}, Floats{NAN, 1}, Floats{1, -INFINITY}}) {
      const DTensor cast = ToFloat8(Spread(world, "tp=4:S(0)", {2}, values));
      EXPECT_EQ(std::isnan(cast.scale().local().ToVector<float>()[0]), !std::isinf(values[1]));
      EXPECT_TRUE(IsClose(FromFloat8(cast), Tensor::Full({2}, NAN, DType::kF32), 0));
    }
  });
}

TEST(Float8, IsNeverSummedAsFloat8) {
  OnceOnRanks(2, [](World& world) {
    const Floats terms = world.rank() == 0 ? Floats{1000, 1} : Floats{-1007, 0};
    const DTensor cast = ToFloat8(FromLocal(LocalOf(world, {2}, terms), L("tp=2:P")));
    EXPECT_EQ(ValuesOf(cast.payload()), (Floats{-448, 64}));
    EXPECT_TRUE(FailsWith(cast.Redistribute({Partial{}}), "never summed"));
    EXPECT_TRUE(ThrowsWith([&] { FromLocal(ToLocal(cast), L("tp=2:P")); }, "never summed"));
    EXPECT_TRUE(
        ThrowsWith([&] { MeshGroup(world, cast.layout().mesh(), {"tp"}).AllReduce(ToLocal(cast)); },
                   "never summed"));
    EXPECT_TRUE(ThrowsWith([&] { Sum(cast); }, "e4m3"));
    // Nothing drops the scale silently.
    EXPECT_TRUE(FailsWith(cast.FullTensor(), "scale"));
    EXPECT_TRUE(FailsWith(cast.RedistributeInto(cast), "scale"));
    EXPECT_TRUE(ThrowsWith([&] { Concat({cast, cast}, 0); }, "FromFloat8"));
    EXPECT_EQ(Item(Slice(Transpose(Reshape(cast, {1, 2}), 0, 1), 0, 0, 1)), -7);
    EXPECT_TRUE(
        ThrowsWith([&] { ToFloat8(FromFloat8(cast), {DType::kBF16}); }, "e4m3 or e5m2, not bf16"));
    EXPECT_TRUE(
        ThrowsWith([&] { ToLocal(ToFloat8(FromFloat8(cast), {.scaling = Float8Scaling::kRow})); },
                   "row or block scales"));
  });
}

// A matrix whose magnitudes differ by row and by column, and its cast by dense arithmetic.
struct DenseCast {
  DenseCast(const Shape& shape, const Float8Options& options) {
    const bool is_block = options.scaling == Float8Scaling::kBlock,
               is_row = options.scaling == Float8Scaling::kRow;
    const auto group_of = [&](int64_t i) {
      const int64_t row = i / shape[1], column = i % shape[1];
      return is_block           ? row / 128 * 8 + column / 128
             : !is_row          ? 0
             : options.dim == 0 ? column
                                : row;
    };
    Floats given(NumElements(shape)), scaled(given.size()), inverses(given.size());
    std::map<int64_t, double> amaxes;
    for (int64_t i = 0; i < std::ssize(given); ++i) {
      const int64_t size = 1 + i / shape[1] + 3 * (i % shape[1]);
      given[i] = std::sin(static_cast<float>(i)) * static_cast<float>(size);
      amaxes[group_of(i)] = std::max<double>({amaxes[group_of(i)], std::abs(given[i]), 1e-12});
    }
    for (int64_t i = 0; i < std::ssize(given); ++i) {
      const auto scale = static_cast<float>(448 / amaxes[group_of(i)]);
      scaled[i] = given[i] * scale;
      inverses[i] = 1 / scale;
    }
    input = Tensor::FromVector(shape, given);
    payload = Tensor::FromVector(shape, scaled).To(DType::kE4M3).ToVector<float>();
    for (size_t i = 0; i < given.size(); ++i) values.push_back(payload[i] * inverses[i]);
  }

  void ExpectIn(const DTensor& cast) const {
    const Floats found_payload = ValuesOf(cast.payload()),
                 found_values = ValuesOf(FromFloat8(cast));
    if (!cast.layout().mesh().Contains(cast.world().rank())) return;
    EXPECT_TRUE(found_payload == payload && found_values == values) << cast.layout().ToString();
  }

  Tensor input;
  Floats payload;
  Floats values;
};

const std::pair<Shape, Float8Options> kScalings[] = {
    {{5, 7}, {}},
    {{5, 7}, {.scaling = Float8Scaling::kRow}},
    {{5, 7}, {.scaling = Float8Scaling::kRow, .dim = 0}},
    {{257, 130}, {.scaling = Float8Scaling::kBlock}}};

TEST(Float8, HasTheSameBitsInEveryLayoutAndAfterEveryMove) {
  for (const auto& [shape, options] : kScalings) {
    const DenseCast dense(shape, options);
    OnceOnRanks(4, [&](World& world) {
      Generator random(3);
      for (int i = 0; i < (shape[0] > 128 ? 21 : 70) / SweepStride(); ++i) {
        const Layout from = random.RandomLayout(shape, 4), to = random.RandomLayout(shape, 4);
        if (from.reduction() || to.reduction()) continue;
        const DTensor cast =
            ToFloat8(OrThrow(DTensor::FromWhole(world, dense.input, from)), options);
        dense.ExpectIn(cast);
        dense.ExpectIn(
            OrThrow(i % 2 == 0 ? cast.Redistribute(to) : cast.RedistributeAsync(to).Wait()));
      }
    });
  }
}

TEST(Float8, ShardsItsScalesWithItsDataAndMovesAByteForEachElement) {
  OnceOnRanks(2, [](World& world) {
    const DTensor x = OrThrow(DTensor::Full(world, {512, 130}, 1, DType::kBF16, L("tp=2:S(0)")));
    const std::pair<Float8Scaling, int64_t> scale_counts[] = {
        {Float8Scaling::kTensor, 0}, {Float8Scaling::kRow, 256}, {Float8Scaling::kBlock, 2 * 2}};
    for (const auto& [scaling, count] : scale_counts) {
      const Trace trace(world);
      const DTensor cast = ToFloat8(x, {.scaling = scaling});
      EXPECT_EQ(trace.records().size(), count == 0 ? 1 : 0);
      EXPECT_EQ(OrThrow(cast.Redistribute({Replicate{}})).original_dtype(), DType::kBF16);
      EXPECT_EQ(trace.records().back().bytes_received, int64_t{256} * 130 + 4 * count);
    }
  });
}

TEST(Float8, SavesAndLoadsWithItsScalesIntoAnotherLayout) {
  for (const auto& [shape, options] : kScalings) {
    const DenseCast dense(shape, options);
    const std::string path = TempPath(absl::StrCat(options.scaling, options.dim));
    OnceOnRanks(4, [&](World& world) {
      const DTensor cast = ToFloat8(
          OrThrow(DTensor::FromWhole(world, dense.input, L("a=2,b=2:S(0),S(1)"))), options);
      OrThrow(SaveStateDict(world, path, {{"w", cast}}, {.sync = false}));
      const DTensor loaded =
          ToFloat8(OrThrow(DTensor::Zeros(world, shape, DType::kF32, L("tp=3:S(0)"))), options);
      OrThrow(LoadStateDictInto(world, path, {{"w", loaded}}));
      dense.ExpectIn(loaded);
      const StateDict parts = OrThrow(LoadStateDict(world, path, "tp=4:R"));
      dense.ExpectIn(Float8FromParts(parts.at("w"), parts.at("w_scale_inv"), DType::kF32, options));
      EXPECT_TRUE(
          FailsWith(SaveStateDict(world, path + "2", {{"w", cast}, {"w_scale_inv", cast.scale()}}),
                    "is taken"));
    });
  }
}

TEST(Float8, LoadingIntoOneTensorLeavesThoseThatItCameFrom) {
  const std::string path = TempPath("other_scale");
  OnceOnRanks(2, [&](World& world) {
    OrThrow(SaveStateDict(world, path, {{"w", ToFloat8(Spread(world, "tp=2:R", {2}, {14, 2}))}},
                          {.sync = false}));
    const DTensor cut = ToFloat8(Spread(world, "tp=2:S(0)", {2}, {1, -7}));
    const DTensor gathered = OrThrow(cut.Redistribute({Replicate{}}));

    OrThrow(LoadStateDictInto(world, path, {{"w", gathered}}));
    EXPECT_EQ(ValuesOf(FromFloat8(gathered)), (Floats{14, 2}));
    EXPECT_EQ(ValuesOf(FromFloat8(cut)), (Floats{1, -7}));
    const DTensor longer = ToFloat8(Spread(world, "tp=2:R", {3}, {1, 2, 7}));
    EXPECT_TRUE(FailsWith(LoadStateDictInto(world, path, {{"w", Slice(longer, 0, 0, 2)}}),
                          "shares its scale"));
    EXPECT_TRUE(ThrowsWith([&] { ToFloat8(cut, {DType::kE5M2}); }, "is float8 already"));
    EXPECT_EQ(ValuesOf(ToFloat8(Spread(world, "tp=2:S(0)", {3, 1}, {1, 7, 14}),
                                {.scaling = Float8Scaling::kBlock, .block_size = 2})
                           .scale()),
              (Floats{64, 32}));
  });
}

// The dtype of each call that isn't for an amax or a scale.
std::string LargeCalls(const Trace& trace) {
  std::string calls;
  for (const Trace::Record& record : trace.records()) {
    if (record.bytes_received > 8)
      absl::StrAppend(&calls, record.collective, " ",
                      record.tensors.substr(0, record.tensors.find('[')), "; ");
  }
  return calls;
}

TEST(Float8, GoesThroughTheCollectivesOfAGroup) {
  OnceOnRanks(2, [](World& world) {
    const MeshGroup group(world, OrThrow(DeviceMesh::Parse("tp=2")), {"tp"});
    // With an amax of 7, 1.1 rounds to 1.125 in e4m3, and to 1 in e5m2.
    const auto rows = [&](const Floats& values) {
      return DTensor::Local(world, Tensor::FromVector({std::ssize(values), 1}, values)
                                       .Expand({std::ssize(values), 16})
                                       .Clone());
    };
    const float own = world.rank() == 0 ? 1.1f : -7;
    for (const auto gradient : {MeshGroup::Gradient::kReduceScatter, MeshGroup::Gradient::kSplit}) {
      const DTensor x = rows({own}).RequireGrad();
      const Trace trace(world);
      const DTensor y = FromFloat8(group.AllGather(ToFloat8(group, x), 0, {}, gradient));
      Backward(y, rows({1.1f, 3}));
      const bool sums = gradient == MeshGroup::Gradient::kReduceScatter;
      EXPECT_EQ(LargeCalls(trace),
                sums ? "all_gather e4m3; reduce_scatter f32; " : "all_gather e4m3; ");
      EXPECT_EQ(ValuesOf(y), ValuesOf(rows({1.125, -7})));
      EXPECT_EQ(ValuesOf(*x.grad()),
                ValuesOf(rows({(world.rank() == 0 ? 1.1f : 3.0f) * (sums ? 2.0f : 1.0f)})));
    }
    const DTensor x = rows({1, 2}).RequireGrad();
    {
      const Trace trace(world);
      Backward(CastGradientToFloat8(group, group.ReduceScatter(x, 0)), rows({own}));
      EXPECT_EQ(LargeCalls(trace), "reduce_scatter f32; all_gather e5m2; ");
    }
    EXPECT_EQ(ValuesOf(*x.grad()), ValuesOf(rows({1, -7})));

    const DTensor alone = ToFloat8(rows({own}));
    EXPECT_TRUE(ThrowsWith([&] { group.AllGather(alone, 0); }, "and rank 1 has 64"));
    EXPECT_TRUE(ThrowsWith([&] { FromLocal(alone, L("tp=2:S(0)")); }, "and rank 1 has 64"));
    EXPECT_TRUE(
        ThrowsWith([&] { Backward(CastGradientToFloat8(group.ReduceScatter(x, 0)), rows({own})); },
                   "rank 0 has the scale"));
  });
}

}  // namespace
}  // namespace dtensor::testing
