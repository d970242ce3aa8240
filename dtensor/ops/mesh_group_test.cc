#include "dtensor/dtensor/ops/mesh_group.h"

#include <numeric>

#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

// `factor` times columns `begin` up to `end` of a matrix of two rows, or the transpose of that.
Tensor Columns(int dim, int64_t begin, int64_t end, float factor) {
  Floats values(2 * 20);
  for (size_t i = 0; i < values.size(); ++i) values[i] = factor * static_cast<float>(i + 1);
  return Tensor::FromVector({2, 20}, values).Slice(1, begin, end).Transpose(dim, 1).Contiguous();
}

// Member i's input and output gradient are scaled by i + 1, so every sum over members shows.
void CheckEveryCollective(const MeshGroup& group, int dim, const MeshGroup::Sizes& sizes,
                          bool gives_sizes) {
  World& world = group.world();
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  const int64_t begin = std::accumulate(sizes.begin(), sizes.begin() + group.index(), int64_t{0});
  const auto own = static_cast<float>(group.index() + 1), count = static_cast<float>(group.size());
  const float all = count * (count + 1) / 2;
  const auto part = [&](float factor) {
    return Columns(dim, begin, begin + sizes[group.index()], factor);
  };
  const auto whole = [&](float factor) { return Columns(dim, 0, total, factor); };
  const auto check = [&](std::string_view name, const std::function<DTensor(DTensor)>& call,
                         const Tensor& input, const Tensor& output, const Tensor& output_gradient,
                         const Tensor& input_gradient) {
    const DTensor x = DTensor::Local(world, input).RequireGrad(), y = call(Clone(x));
    EXPECT_TRUE(IsClose(y, output, 0)) << name;
    Backward(y, DTensor::Local(world, output_gradient));
    EXPECT_TRUE(IsClose(*x.grad(), input_gradient, 0)) << name;
  };
  const MeshGroup::Sizes given = gives_sizes ? sizes : MeshGroup::Sizes();
  const MeshGroup::Sizes to_gather =
      gives_sizes || total % group.size() != 0 ? sizes : MeshGroup::Sizes();
  check(
      "gather", [&](const DTensor& x) { return group.AllGather(x, dim, to_gather); }, part(1),
      whole(1), whole(own), part(all));
  check(
      "gather, split",
      [&](const DTensor& x) {
        return group.AllGather(x, dim - 2, to_gather, MeshGroup::Gradient::kSplit);
      },
      part(1), whole(1), whole(own), part(own));
  check(
      "scatter", [&](const DTensor& x) { return group.ReduceScatter(x, dim, given); }, whole(own),
      part(all), part(1), whole(1));
  check(
      "split", [&](const DTensor& x) { return group.Split(x, dim, given); }, whole(own), part(own),
      part(1), whole(1));
  check(
      "identity", [&](const DTensor& x) { return group.AllReduceGradient(x); }, whole(own),
      whole(own), whole(own), whole(all));
  check(
      "sum", [&](const DTensor& x) { return group.AllReduce(x); }, whole(own), whole(all),
      whole(own), whole(own));
  check(
      "mean in place", [&](DTensor x) { return group.AllReduceMeanInPlace(x), x; },
      whole(own * count), whole(all), whole(own), whole(own));
  check(
      "sum in place", [&](DTensor x) { return group.AllReduceSumInPlace(x), x; }, whole(own),
      whole(all), whole(own), whole(own * count));
  if (dim != 0) return;
  check(
      "rows", [&](const DTensor& x) { return group.ConcatRows(x, to_gather); }, part(1), whole(1),
      whole(own), part(all));
  const DTensor joined = group.ConcatUnevenRows(DTensor::Local(world, part(1)).RequireGrad());
  EXPECT_TRUE(IsClose(joined, whole(1), 0));
  EXPECT_FALSE(joined.requires_grad());
}

TEST(MeshGroup, HasTheValuesAndGradientsOfItsTable) {
  OnceOnRanks(4, [](World& world) {
    const DeviceMesh mesh = OrThrow(DeviceMesh::Parse("a=2,one=1,b=2"));
    for (const int dim : {0, 1}) {
      const MeshGroup all(world, mesh, {"b", "a"});
      EXPECT_EQ(all.ranks(), (std::vector{0, 2, 1, 3}));
      CheckEveryCollective(all, dim, {2, 2, 2, 2}, false);
      CheckEveryCollective(all, dim, {2, 2, 2, 3}, false);
      CheckEveryCollective(all, dim, {3, 3, 3, 1}, false);
      CheckEveryCollective(all, dim, {5, 0, 1, 2}, true);
      CheckEveryCollective({world, mesh, {"a"}}, dim, {2, 1}, false);
      CheckEveryCollective({world, mesh, {"one"}}, dim, {3}, false);
    }
  });
}

TEST(MeshGroup, TellsWhetherAllRanksAreEqual) {
  OnceOnRanks(3, [](World& world) {
    const MeshGroup group(world, OrThrow(DeviceMesh::Parse("tp=3")), {"tp"});
    const bool is_last = world.rank() == 2;
    EXPECT_TRUE(group.IsEqualOnAllRanks(LocalOf(world, {2}, {1, NAN})));
    EXPECT_FALSE(group.IsEqualOnAllRanks(LocalOf(world, {2}, {1, is_last ? 2.0f : 3.0f})));
    EXPECT_FALSE(group.IsEqualOnAllRanks(LocalOf(world, is_last ? Shape{2} : Shape{1, 2}, {1, 2})));
  });
}

TEST(MeshGroup, RefusesBadArgumentsInAGroupOfOneToo) {
  OnceOnRanks(2, [](World& world) {
    const DeviceMesh mesh = OrThrow(DeviceMesh::Parse("one=1,two=2"));
    const DTensor x = LocalOf(world, {2, 2}, {1, 2, 3, 4});
    for (const MeshGroup& group :
         {MeshGroup(world, mesh, {"one"}), MeshGroup(world, mesh, {"two"})}) {
      DTensor columns = Transpose(x, 0, 1);
      EXPECT_TRUE(ThrowsWith([&] { group.AllReduceMeanInPlace(columns); }, "not contiguous"));
      EXPECT_TRUE(ThrowsWith([&] { group.AllReduceSumInPlace(columns); }, "not contiguous"));
      DTensor leaf = x.RequireGrad();
      EXPECT_TRUE(ThrowsWith([&] { group.AllReduceSumInPlace(leaf); }, "overwrite a leaf"));
      EXPECT_TRUE(ThrowsWith([&] { group.AllGather(x, 2); }, "AllGather: "));
      EXPECT_TRUE(ThrowsWith([&] { group.Split(x, -3); }, "Split: "));
      EXPECT_TRUE(ThrowsWith([&] { group.AllGather(x, 0, {2, 2, 2}); }, "there are 3 sizes"));
      EXPECT_TRUE(ThrowsWith([&] { group.ReduceScatter(x, 0, {1, 1, 0}); }, "there are 3 sizes"));
      EXPECT_TRUE(
          ThrowsWith([&] { group.Split(x, 0, MeshGroup::Sizes(group.size(), 3)); }, "add up to"));
      EXPECT_TRUE(
          ThrowsWith([&] { group.AllReduce(Spread(world, "tp=2:R", {}, {1})); }, "is distributed"));
    }
    EXPECT_TRUE(ThrowsWith([&] { MeshGroup(world, mesh, {"two"}).Split(Slice(x, 0, 0, 1), 0); },
                           "can't share 1 element"));
    EXPECT_TRUE(ThrowsWith([&] { MeshGroup(world, mesh, {"tp"}); }, "tp"));
  });
  const auto unequal = [](World& world) {
    const MeshGroup group(world, OrThrow(DeviceMesh::Parse("tp=2")), {"tp"});
    ValuesOf(group.AllGather(LocalOf(world, {world.rank() + 1}, Floats(world.rank() + 1)), 0));
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, unequal, EveryWay().back()), "in sizes 2,2"));
}

}  // namespace
}  // namespace dtensor::testing
