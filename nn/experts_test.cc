#include "dtensor/dtensor.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

const Tensor& LayerFixture(const std::string& name) {
  return Fixtures("causal_lms").at("layer." + name);
}

void Overwrite(const DTensor& x, const Tensor& whole) {
  x.local().CopyFrom(OrThrow(DTensor::FromWhole(x.world(), whole, x.layout())).local());
}

TEST(Experts, MatchTransformersWithSharedExpertsOnAnyMesh) {
  const std::tuple<const char*, nn::ExpertParallel> cases[] = {
      {"ep=2,tp=3:S(0),R", {}},
      {"ep=8:S(0)", {}},
      {"ep=3:R", {}},
      {"tp=2,ep=2,fsdp=2:S(1),S(0),S(0)", {.output = Shard{1}, .keeps_experts_whole = true}},
      {"dp=2,ep=2:P,S(2)", {}}};
  for (const auto& [layout_text, style] : cases) {
    const Layout layout = L(layout_text);
    OnceOnRanks(layout.mesh().size(), [&](World& world) {
      SCOPED_TRACE(layout_text);
      nn::MixtureOfExperts layer(
          world, 6, 5, {.experts = 7, .top_k = 3, .normalizes_weights = false, .shared_width = 10});
      nn::Parallelize(layer, layout.mesh(), {{"", style}});
      for (const auto& [name, value] : layer.State()) Overwrite(value, LayerFixture(name));
      const DTensor x = OrThrow(DTensor::FromWhole(world, LayerFixture("x"), layout)).RequireGrad();
      const DTensor y = layer(x);
      EXPECT_TRUE(IsClose(y, LayerFixture("y"), 1e-5));
      Backward(y, OrThrow(DTensor::FromWhole(world, LayerFixture("gradient.y"), layout)));
      EXPECT_TRUE(IsClose(*x.grad(), LayerFixture("gradient.x"), 1e-5));
      for (const auto& [name, parameter] : layer.Parameters())
        EXPECT_TRUE(IsClose(*parameter->grad(), LayerFixture("gradient." + name), 1e-5)) << name;
    });
  }
}

TEST(Experts, BalancingLossIsThatOfTransformers) {
  OnceOnRanks(4, [](World& world) {
    const DTensor logits =
        OrThrow(DTensor::FromWhole(world, LayerFixture("routers"), L("dp=2,cp=2:S(1),S(2)")))
            .RequireGrad();
    const DTensor mask =
        OrThrow(DTensor::FromWhole(world, LayerFixture("mask"), L("dp=2,cp=2:S(0),R")));
    const DTensor loss = nn::BalancingLoss(Split(logits, 0, {1, 1}), 3, mask);
    Backward(loss);
    EXPECT_TRUE(IsClose(loss, LayerFixture("loss"), 1e-6));
    EXPECT_TRUE(IsClose(*logits.grad(), LayerFixture("gradient.routers"), 1e-5));
  });
}

// Every token goes to expert 1 alone, so the other experts and their rank get none.
TEST(Experts, AreEachAFloat8LinearEvenIfOthersGetNoTokens) {
  for (const nn::Float8Config& config : {nn::Float8Config(), nn::Float8Config::RowScaled()}) {
    OnceOnRanks(8, [&](World& world) {
      const DeviceMesh mesh = OrThrow(DeviceMesh::Parse("dp=2,ep=2,tp=2"));
      nn::MixtureOfExperts layer(world, 6, 5, {.experts = 4});
      EXPECT_EQ(nn::ConvertToFloat8(layer, config), 1);
      nn::Parallelize(layer, mesh, {{"", nn::ExpertParallel()}});
      const auto spread = [&](const Tensor& whole) {
        return OrThrow(DTensor::FromWhole(world, whole, nn::BatchLayout(mesh)));
      };
      const DTensor x = spread(LayerFixture("x")).RequireGrad();
      const DTensor y = layer.experts()({x, spread(Tensor::Full({3, 5, 1}, 1, DType::kI32)),
                                         spread(Tensor::Full({3, 5, 1}, 1, DType::kF32))});
      Backward(y, spread(LayerFixture("gradient.y")));

      const auto of_expert = [](const DTensor& stack, int expert) {
        return OrThrow(stack.Detach().FullTensor())
            .Slice(0, expert, expert + 1)
            .View({stack.shape()[1], stack.shape()[2]});
      };
      nn::Float8Linear gate_up(world, 6, 10, {.bias = false}, config),
          down(world, 5, 6, {.bias = false}, config);
      Overwrite(gate_up.weight().value(), of_expert(layer.experts().gate_up().value(), 1));
      Overwrite(down.weight().value(), of_expert(layer.experts().down().value(), 1));
      const DTensor alone =
          DTensor::Local(world, LayerFixture("x").Clone(world.allocator())).RequireGrad();
      const std::vector<DTensor> halves = Split(gate_up(alone), -1, {5, 5});
      const DTensor expected = down(GatedSilu(halves[0], halves[1]));
      Backward(expected, DTensor::Local(world, LayerFixture("gradient.y")));
      EXPECT_TRUE(IsClose(y, expected.local(), 1e-5));
      EXPECT_TRUE(IsClose(*x.grad(), alone.grad()->local(), 1e-5));
      EXPECT_TRUE(IsClose(of_expert(*layer.experts().gate_up().grad(), 1),
                          gate_up.weight().grad()->local(), 1e-5));
      EXPECT_TRUE(IsClose(of_expert(*layer.experts().down().grad(), 1),
                          down.weight().grad()->local(), 1e-5));
      EXPECT_TRUE(IsClose(of_expert(*layer.experts().down().grad(), 3),
                          Tensor::Zeros({6, 5}, DType::kF32), 0));
    });
  }
}

TEST(Experts, RefuseBadInputOnEveryRank) {
  OnceOnRanks(2, [](World& world) {
    EXPECT_TRUE(ThrowsWith([&] { nn::MixtureOfExperts(world, 2, 2, {.experts = 1}); },
                           "go to 2 of 1 experts"));
    nn::MixtureOfExperts layer(world, 1, 2, {.experts = 2});
    const DeviceMesh mesh = OrThrow(DeviceMesh::Parse("ep=2"));
    EXPECT_TRUE(
        ThrowsWith([&] { nn::Parallelize(layer, mesh, {{"experts", nn::ExpertParallel()}}); },
                   "is for a MixtureOfExperts"));
    nn::Parallelize(layer, mesh, {{"", nn::ExpertParallel()}});
    const DTensor x = Spread(world, "ep=2:S(0)", {2, 1}, {2, 2});
    EXPECT_TRUE(
        ThrowsWith([&] { layer.experts()({x, Cast(x, DType::kI32), x}); }, "no expert 2 among 2"));
    EXPECT_TRUE(ThrowsWith([&] { layer.experts()({x, x, x}); }, "named by integers"));
  });
}

TEST(MeshGroup, AllToAllSingleFindsItsSizesAndSendsGradientsBack) {
  OnceOnRanks(2, [](World& world) {
    const MeshGroup group(world, OrThrow(DeviceMesh::Parse("ep=2")), {"ep"});
    const bool is_first = world.rank() == 0;
    const DTensor x =
        (is_first ? LocalOf(world, {3}, {1, 2, 3}) : LocalOf(world, {2}, {4, 5})).RequireGrad();
    const DTensor y =
        group.AllToAllSingle(x, is_first ? MeshGroup::Sizes{1, 2} : MeshGroup::Sizes{2, 0});
    EXPECT_EQ(ValuesOf(y), (is_first ? Floats{1, 4, 5} : Floats{2, 3}));
    Backward(y, y.Detach() * (is_first ? 10 : 100));
    EXPECT_EQ(ValuesOf(*x.grad()), (is_first ? Floats{10, 200, 300} : Floats{40, 50}));
  });
}

}  // namespace
}  // namespace dtensor::testing
