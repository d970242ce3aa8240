#include "dtensor/dtensor/distributed_tensor.h"

#include "dtensor/redistribute/flat_reshard.h"
#include "dtensor/redistribute/internal/redistribution.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/ranks.h"
#include "dtensor/testing/redistribute_checker.h"

namespace dtensor::testing {
namespace {

using Numbers = std::vector<int64_t>;
constexpr DTensor::Check kAcrossRanks = DTensor::Check::kAcrossRanks;

TEST(DTensor, IsDistributedFromOneRankAndGatheredWhole) {
  OnRanks(5, [](World& world) {
    for (int seed = 0; seed < 300; seed += SweepStride()) {
      Generator random(seed);
      const Shape shape = random.RandomShape();
      const Layout layout = random.RandomLayout(shape, world.size());
      const int root = random.Below(world.size());
      const bool is_member = layout.mesh().Contains(world.rank());
      const Tensor whole = Tensor::Iota(shape, DType::kF64);
      const DTensor tensor = OrThrow(DTensor::Distribute(
          world, world.rank() == root || !is_member ? whole : Tensor(), layout, root));
      ASSERT_EQ(tensor.shape(), shape);
      if (!is_member) continue;
      const Tensor gathered = OrThrow(tensor.FullTensor());
      ASSERT_EQ(gathered.shape(), shape) << layout;
      ASSERT_EQ(gathered.ToVector<double>(), whole.ToVector<double>()) << layout;
      ASSERT_OK(DTensor::FromLocal(world, tensor.local(), layout, shape, kAcrossRanks)) << layout;
      if (layout.reduction()) continue;
      ASSERT_EQ(tensor.local().ToVector<int64_t>(),
                DenseLayout(layout, shape).by_rank.at(world.rank()).elements)
          << layout;
      for (const Piece& piece : tensor.Pieces()) {
        ASSERT_EQ(tensor.LocalView(piece).ToVector<int64_t>(), ElementsOf(piece.box, shape));
      }
    }
  });
}

TEST(DTensor, WorksOnSubMeshes) {
  OnRanks(4, [](World& world) {
    const DeviceMesh row = OrThrow(DeviceMesh::Parse("dp=2,tp=2")->SubMesh({"tp"}, world.rank()));
    const Tensor own = Tensor::Full({2}, world.rank(), DType::kI64);
    const DTensor tensor =
        OrThrow(DTensor::Distribute(world, own, OrThrow(Layout::Create(row, {Shard{0}}))));
    EXPECT_EQ(tensor.local().ToVector<int64_t>(), Numbers{row.ranks().front()});
    EXPECT_EQ(DTensor::FromLocal(world, own, L("a=2:S(0)")).ok(), world.rank() < 2);
  });
}

TEST(DTensor, UnevenShardsAreContiguousAndGatherToTheTrueShape) {
  OnRanks(4, [](World& world) {
    const DTensor rows = OrThrow(DTensor::Zeros(world, {5, 10}, DType::kF32, L("a=4:S(0)")));
    EXPECT_EQ(rows.local().size(0), (Numbers{2, 2, 1, 0})[world.rank()]);
    EXPECT_EQ(OrThrow(rows.FullTensor()).shape(), (Shape{5, 10}));
    const DTensor columns =
        OrThrow(DTensor::Distribute(world, Tensor::Iota({3, 9}, DType::kF32), L("a=2,b=2:R,S(1)")));
    EXPECT_EQ(columns.local().strides(), (Dims{5 - world.rank() % 2, 1}));
  });
}

TEST(DTensor, FullHasItsValueUnderEveryPartial) {
  OnRanks(4, [](World& world) {
    for (const char* layout :
         {"a=2,b=2:P,P", "a=2,b=2:P(prod),S(0)", "a=2,b=2:R,P(avg)", "a=4:P(max)", "a=4:P(min)"}) {
      EXPECT_EQ(OrThrow(OrThrow(DTensor::Full(world, {3}, -5, DType::kF32, L(layout))).FullTensor())
                    .ToVector<int64_t>(),
                Numbers(3, -5))
          << layout;
    }
  });
}

TEST(DTensor, CallerSuppliedWidthsAreUsedOrRefusedOnEveryRank) {
  OnRanks(4, [](World& world) {
    const Tensor whole = Tensor::Iota({2, 14}, DType::kI64);
    const Numbers edges = {0, 2, 5, 9, 14};
    const Tensor own = whole.Slice(1, edges[world.rank()], edges[world.rank() + 1]);
    EXPECT_TRUE(FailsWith(DTensor::FromLocal(world, own, L("a=4:S(1)"), {2, 14}, kAcrossRanks),
                          "rank 0 has shape 2x2, but a=4:S(1) gives it 2x4"));
    const DTensor inferred = OrThrow(DTensor::FromLocal(world, own, L("a=4:S(1)")));
    EXPECT_EQ(inferred.local().bytes(), own.bytes());
    EXPECT_EQ(OrThrow(inferred.FullTensor()).ToVector<int64_t>(), whole.ToVector<int64_t>());
    EXPECT_TRUE(
        FailsWith(DTensor::FromLocal(world, own, L("a=2,b=2:S(1),S(1)")), "rank 0 has shape 2x2"));
    const DTensor chunked = OrThrow(DTensor::FromLocal(
        world, Tensor::Zeros({world.rank() == 0 ? 2 : 1}, DType::kF32), L("a=2,b=2:S(0),S(0)")));
    EXPECT_EQ(chunked.shape(), Shape{5});
  });
}

TEST(DTensor, TheCheckAcrossRanksFindsEveryDisagreement) {
  OnRanks(4, [](World& world) {
    const bool odd_one = world.rank() == 3;
    const auto check = [&](const Tensor& local, std::string_view layout, DimsView shape) {
      return DTensor::FromLocal(world, local, L(layout), shape, kAcrossRanks);
    };
    const Tensor zeros = Tensor::Zeros({2}, DType::kF32);
    const Tensor different = Tensor::Full({2}, odd_one ? 1 : 0, DType::kF32);
    EXPECT_TRUE(FailsWith(check(different, "a=2,b=2:R,S(0)", {4}),
                          "rank 1 and rank 3 are replicas of [2:4] but hold different values"));
    EXPECT_TRUE(FailsWith(
        check(
            different,
            R"({"mesh": "a=4", "placements": [{"shard": 0, "sections": [4, 2], "repeat": true}]})",
            {6}),
        "replicas of [5:6]"));
    EXPECT_TRUE(FailsWith(check(odd_one ? zeros.To(DType::kI32) : zeros, "a=4:R", {2}),
                          "rank 3 give different dtypes"));
    EXPECT_TRUE(FailsWith(check(zeros, odd_one ? "a=4:P" : "a=4:R", {2}),
                          "different layouts or global shapes"));
    EXPECT_TRUE(FailsWith(check(zeros, "a=4:S(0)", {odd_one ? 9 : 8}),
                          "different layouts or global shapes"));
    EXPECT_OK(check(different, "a=4:P", {2}));
    EXPECT_OK(check(odd_one ? zeros.Slice(0, 0, 1).Expand({2}) : zeros, "a=4:R", {2}));
  });
}

TEST(DTensor, AnUncheckedWrongShapePoisonsTheWorld) {
  const absl::Status status = TryOnRanks(
      2,
      [](World& world) {
        const absl::StatusOr<DTensor> tensor =
            DTensor::FromLocal(world, Tensor::Zeros({2}, DType::kF32), L("a=2:S(0)"), {3});
        EXPECT_TRUE(
            FailsWith(Outcome(world, tensor.ok() ? tensor->FullTensor().status() : tensor.status()),
                      "rank 1 has shape 2"));
      },
      TestOptions());
  EXPECT_FALSE(status.ok());
}

TEST(DTensor, PrintsWhatThisRankHolds) {
  OnRanks(3, [](World& world) {
    const DTensor tensor =
        OrThrow(DTensor::Distribute(world, Tensor::Iota({2, 2}, DType::kI32), L("tp=3:S(-1)")));
    const char* expected[] = {"rank 0 holds [0:2, 0:1]\n[[0],\n [2]]",
                              "rank 1 holds [0:2, 1:2]\n[[1],\n [3]]", "rank 2 holds nothing"};
    EXPECT_EQ(tensor.ToString(),
              std::string("DTensor i32[2x2] on tp=3:S(1); ") + expected[world.rank()]);
  });
}

TEST(DTensor, PlansAreCachedByValue) {
  OnRanks(2, [](World& world) {
    const auto find = [&](const char* to, DType dtype) {
      const BoundLayout from = OrThrow(BoundLayout::Create(L("a=2:S(0)"), {4, 4}));
      const Layout target = L(to);
      return OrThrow(Redistribution::Find(world, {{&from, &target, dtype}}, true));
    };
    EXPECT_EQ(find("a=2:R", DType::kF32), find("a=2:R", DType::kF32));
    EXPECT_NE(find("a=2:R", DType::kF32), find("a=2:R", DType::kI32));
    EXPECT_EQ(find("b=2:R", DType::kF32)->items[0].to.layout(), L("b=2:R"));
  });
}

TEST(ReshardFlat, TakesOneAllToAllSingle) {
  OnRanks(4, [](World& world) {
    const Numbers from = {0, 3, 6, 9, 12};
    const Numbers to = {0, 1, 2, 10, 12};
    const std::vector<int> group = {3, 1, 0, 2};
    const size_t index = std::ranges::find(group, world.rank()) - group.begin();
    const Tensor whole = Tensor::Iota({12}, DType::kI64);
    const Tensor part =
        OrThrow(ReshardFlat(world, group, whole.Slice(0, from[index], from[index + 1]),
                            {from.data(), 4}, {to.data(), 4}, 12));
    EXPECT_EQ(part.ToVector<int64_t>(),
              whole.Slice(0, to[index], to[index + 1]).ToVector<int64_t>());
    EXPECT_EQ(world.stats().synchronizations, 1);
    EXPECT_TRUE(FailsWith(ReshardFlat(world, group, part, from, to, 12), "one per member"));
  });
}

}  // namespace
}  // namespace dtensor::testing
