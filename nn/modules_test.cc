#include <cmath>

#include "absl/strings/str_join.h"
#include "dtensor/dtensor.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

DeviceMesh MeshOf(std::string_view text) { return OrThrow(DeviceMesh::Parse(text)); }

Tensor Wave(DimsView shape) {
  Floats values(NumElements(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  return Tensor::FromVector(shape, values);
}

// Constructed after the same seed, two models have the same parameters.
template <typename Model, typename... Arguments>
std::unique_ptr<Model> Seeded(World& world, const Arguments&... arguments) {
  DefaultRandomStream(world) = {.seed = 1};
  return std::make_unique<Model>(world, arguments...);
}

void ExpectSameGradients(nn::Module& found, nn::Module& expected) {
  for (const auto& [name, parameter] : found.Parameters()) {
    EXPECT_TRUE(IsClose(*parameter->grad(), expected.FindParameter(name).grad()->local(), 1e-5))
        << name;
  }
}

// Gives its inputs back.
class Echo : public nn::Module {
 public:
  using Module::Module;

 private:
  nn::Values Forward(const nn::Values& inputs) override { return inputs; }
};

class Tied : public nn::Module {
 public:
  explicit Tied(World& world)
      : Module(world),
        table_(Add<nn::Embedding>("table", 7, 5)),
        norm_(Add<nn::LayerNorm>("inner.norm", 5)),
        dropout_(Add<nn::Dropout>("inner.dropout", 0.3)),
        head_(Add<nn::Linear>("head", 5, 7)) {
    Tie("head.weight", table_->weight());
  }

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    return head_(dropout_(norm_(table_(inputs[0]))));
  }

  nn::Member<nn::Embedding> table_;
  nn::Member<nn::LayerNorm> norm_;
  nn::Member<nn::Dropout> dropout_;
  nn::Member<nn::Linear> head_;
};

TEST(Modules, NameTheirParametersAndMakeThemOnlyAsShards) {
  OnceOnRanks(4, [](World& world) {
    const auto alone = Seeded<Tied>(world), spread = Seeded<Tied>(world);
    nn::Parallelize(*spread, MeshOf("fsdp=2,tp=2"),
                    {{"table", nn::RowwiseParallel()}, {"head", nn::ColwiseParallel()}});
    std::vector<std::string> names;
    for (const auto& [name, parameter] : spread->Parameters()) {
      names.push_back(name);
      EXPECT_FALSE(parameter->exists());
      EXPECT_EQ(ValuesOf(parameter->value()), ValuesOf(alone->State().at(name))) << name;
    }
    EXPECT_EQ(absl::StrJoin(names, " "),
              "table.weight inner.norm.weight inner.norm.bias head.bias");
    EXPECT_EQ(spread->State().at("table.weight").local().shape(),
              (Shape{world.rank() == 3 ? 1 : 2, 5}));
    EXPECT_EQ(spread->FindModule("inner.norm").type_name(), "LayerNorm");
  });
}

TEST(Modules, TiedAndWithDropoutMatchOneRankUnderSequenceParallel) {
  OnceOnRanks(3, [](World& world) {
    const Tensor ids = Tensor::FromVector<int64_t>({2, 4}, {0, 6, 3, 3, 1, 5, 2, 6});
    const auto alone = Seeded<Tied>(world);
    const DTensor expected =
        CrossEntropy((*alone)(DTensor::Local(world, ids)), DTensor::Local(world, ids));
    Backward(expected);
    for (const bool is_local : {false, true}) {
      const auto spread = Seeded<Tied>(world);
      nn::Parallelize(
          *spread, MeshOf("tp=3"),
          {{"table", nn::RowwiseParallel{.output = Shard{1}, .use_local_output = is_local}},
           {"inner.*", nn::SequenceParallel{.use_local_output = is_local}},
           {"head", nn::ColwiseParallel{.input = Shard{1}}}});
      const DTensor loss = CrossEntropy((*spread)(DTensor::Local(world, ids)),
                                        OrThrow(DTensor::FromWhole(world, ids, L("tp=3:R"))));
      EXPECT_TRUE(IsClose(loss, expected.local(), 1e-5));
      Backward(loss);
      ExpectSameGradients(*spread, *alone);
    }
    alone->SetTraining(false);
    EXPECT_EQ(ValuesOf((*alone)(DTensor::Local(world, ids))),
              ValuesOf((*alone)(DTensor::Local(world, ids))));
  });
}

TEST(Styles, TakeAndGiveLocalTensorsOnEveryMesh) {
  OnceOnRanks(4, [](World& world) {
    const nn::MlpOptions options{.gated = false, .activation = Gelu, .bias = true};
    const auto alone = Seeded<nn::Mlp>(world, 3, 5, options);
    const DTensor whole = DTensor::Local(world, Wave({5, 3})).RequireGrad(),
                  expected = (*alone)(whole);
    Backward(Sum(expected * expected));
    for (const DeviceMesh& mesh : {MeshOf("tp=4"), MeshOf("fsdp=2,tp=2"), MeshOf("dp=4")}) {
      const auto spread = Seeded<nn::Mlp>(world, 3, 5, options);
      nn::Parallelize(*spread, mesh,
                      {{"up_proj", nn::ColwiseParallel{.use_local_output = true}},
                       {"down_proj", nn::RowwiseParallel{.use_local_output = true}}});
      const DTensor x =
          OrThrow(DTensor::FromWhole(world, whole.local(), nn::BatchLayout(mesh))).RequireGrad();
      const DTensor y = (*spread)(ToLocal(x));
      ASSERT_TRUE(y.is_local());
      EXPECT_TRUE(IsClose(FromLocal(y, nn::BatchLayout(mesh)), expected.local(), 1e-5));
      Backward(Sum(y * y));
      ExpectSameGradients(*spread, *alone);
      EXPECT_TRUE(IsClose(*x.grad(), whole.grad()->local(), 1e-5));
      if (mesh.names()[0] == "tp") continue;
      const DTensor replicated =
          OrThrow(x.Redistribute(std::vector<Placement>(mesh.ndim(), Replicate{})));
      EXPECT_TRUE(
          ThrowsWith([&] { (*spread)(replicated); }, "a local tensor must be S(0) on axis"));
    }
  });
}

TEST(Styles, HavePyTorchsDefaultsAndCutFusedOutputsBySection) {
  OnceOnRanks(2, [](World& world) {
    nn::Linear colwise(world, 4, 6), rowwise(world, 6, 4),
        fused(world, 4, 8, {.out_sections = {4, 4}});
    nn::Embedding table(world, 3, 4);
    for (nn::Module* module : std::vector<nn::Module*>{&colwise, &fused, &table})
      nn::Parallelize(*module, MeshOf("tp=2"), {{"", nn::ColwiseParallel()}});
    nn::Parallelize(rowwise, MeshOf("model=2"), {{"", nn::RowwiseParallel()}});
    const DTensor x = table(DTensor::Local(world, Tensor::Zeros({5}, DType::kI64)));
    EXPECT_EQ(x.layout(), L("tp=2:S(1)"));
    EXPECT_EQ(colwise(x).layout(), L("tp=2:S(1)"));
    EXPECT_EQ(rowwise(colwise(x)).layout(), L("model=2:R"));
    EXPECT_EQ(*rowwise.weight().layout(), L("model=2:S(1)"));
    EXPECT_EQ(*rowwise.bias()->layout(), L("model=2:R"));
    EXPECT_EQ(fused.weight().value().Pieces().size(), 2);
    EXPECT_EQ(Split(fused(x), -1, {4, 4})[1].layout(), L("tp=2:S(1)"));
  });
}

TEST(Styles, PreparePositionalAndNamedTensorsAndLeaveOthers) {
  OnceOnRanks(2, [](World& world) {
    Echo echo(world);
    nn::Parallelize(echo, MeshOf("tp=2"),
                    {{"", nn::PrepareInput{.positional = {{Shard{0}, Replicate{}}, {}},
                                           .named = {{"mask", {Partial{}, Shard{0}}}}}},
                     {"", nn::PrepareOutput{.named = {{"mask", {.desired = Replicate{}}}},
                                            .use_local_output = true}}});
    const DTensor x = LocalOf(world, {1}, {static_cast<float>(world.rank() + 1)});
    const nn::Values out = echo.Call({{x, x}, {{"mask", x}, {"other", x}}});
    EXPECT_EQ(out[0].layout(), L("tp=2:R"));
    EXPECT_EQ(ValuesOf(out[0]), (Floats{1, 2}));
    EXPECT_TRUE(out[1].is_local() && out["other"].is_local() && out["mask"].is_local());
    EXPECT_EQ(Item(out["mask"]), 3);
    EXPECT_EQ(out[1].local().bytes(), x.local().bytes());
    EXPECT_TRUE(
        ThrowsWith([&] { echo(x); },
                   "PrepareInput: the style has 2 positional entries, and the call has 1 tensor"));
    EXPECT_TRUE(ThrowsWith([&] { echo({x, x}); }, "no tensor named 'mask'"));
  });
}

TEST(Parallelize, RefusesABadPlanAndChangesNothing) {
  OnceOnRanks(2, [](World& world) {
    Tied model(world);
    const auto refuses = [&](std::string_view mesh, const nn::ParallelPlan& plan,
                             std::string_view words) {
      return ThrowsWith([&] { nn::Parallelize(model, MeshOf(mesh), plan); }, words);
    };
    EXPECT_TRUE(refuses("tp=2",
                        {{"head", nn::ColwiseParallel()}, {"*norm", nn::SequenceParallel()}},
                        "the pattern '*norm' matches no module"));
    EXPECT_TRUE(refuses(
        "tp=2", {{"**.norm", nn::ColwiseParallel()}},
        "'inner.norm': ColwiseParallel is for a Linear or an Embedding, and this is a LayerNorm"));
    EXPECT_TRUE(refuses("tp=2", {{"*", nn::ColwiseParallel()}},
                        "'table.weight': one style places it as S(1) and another as S(0)"));
    EXPECT_TRUE(refuses("x=1,y=2", {}, "axis 'x' is not tp, fsdp, dp or replica"));
    EXPECT_TRUE(refuses("tp=4", {}, "the world has only 2 ranks"));
    // What exists already is spread from the first rank.
    model.FindParameter("head.bias").value().local().Fill(world.rank() + 5);
    nn::Parallelize(model, MeshOf("tp=2"), {{"head", nn::ColwiseParallel()}});
    EXPECT_EQ(ValuesOf(model.State().at("head.bias")), Floats(7, 5));
    EXPECT_TRUE(refuses("tp=2", {}, "has a layout already"));
    EXPECT_TRUE(ThrowsWith([&] { model(DTensor::Local(world, Tensor::Zeros({1}, DType::kI64))); },
                           "table: Embedding: one input is local"));
  });
}

TEST(Parallelize, FullyShardedGathersOnUseAndReduceScattersGradients) {
  OnceOnRanks(2, [](World& world) {
    for (const bool reshards : {true, false}) {
      nn::Linear layer(world, 4, 6, {.bias = false});
      nn::Parallelize(layer, MeshOf("fsdp=2"), {}, {.reshard_after_forward = reshards});
      const DTensor x =
          OrThrow(DTensor::FromWhole(world, Wave({2, 4}), L("fsdp=2:S(0)"))).RequireGrad();
      const Trace trace(world);
      Backward(Sum(layer(x)));
      std::vector<std::string> calls;
      for (const Trace::Record& record : trace.records()) {
        calls.push_back(record.collective);
        EXPECT_EQ(record.bytes_received, 3 * 4 * 4);
      }
      EXPECT_EQ(absl::StrJoin(calls, " "),
                reshards ? "all_gather all_gather reduce_scatter" : "all_gather reduce_scatter");
    }
  });
}

TEST(ManualSharding, SyncsSumsAndClipsByEachParametersMarks) {
  OnceOnRanks(8, [](World& world) {
    const nn::ManualSharding sharding{MeshOf("dp=2,pp=2,tp=2"), {"pp", "tp"}};
    const int rank = world.rank();
    nn::Mlp model(world, 1, 1);
    nn::Parameter &unmarked = model.FindParameter("gate_proj.weight"),
                  &over_tp = model.FindParameter("up_proj.weight");
    nn::Parameter& own = model.FindParameter("down_proj.weight");
    over_tp.shared_over = over_tp.gradient_summed_over = {"tp"};
    own.shared_over.emplace();
    for (const auto& [name, parameter] : model.Parameters()) {
      parameter->value().local().Fill(rank);
      parameter->value().SetGrad(LocalOf(world, {1, 1}, {1}));
    }
    const std::byte* address = unmarked.value().local().bytes();
    nn::SyncSharedParameters(model, sharding);
    EXPECT_EQ(unmarked.value().local().bytes(), address);
    EXPECT_EQ(Item(unmarked.value()), rank - rank % 4);
    EXPECT_EQ(Item(over_tp.value()), rank - rank % 2);
    EXPECT_EQ(Item(own.value()), rank);
    nn::SumSharedGradients(model, sharding.mesh);
    EXPECT_EQ(Item(*unmarked.grad()), 1);
    EXPECT_EQ(Item(*over_tp.grad()), 2);
    EXPECT_NEAR(nn::ClipGradientNorm(model.Parameters(), 1, {.manual = sharding}),
                std::sqrt(1 + 2 * 4 + 4), 1e-6);
    EXPECT_NEAR(Item(*own.grad()), 1 / std::sqrt(13), 1e-6);
  });
}

TEST(Optimizers, ClippingCountsEachElementOnceInAnyLayout) {
  OnceOnRanks(4, [](World& world) {
    Generator random(10);
    for (int i = 0; i < 60; ++i) {
      const Layout layout = random.RandomLayout({2, 3}, 4);
      if (layout.reduction()) continue;
      nn::Embedding table(world, 2, 3);
      table.weight().SetLayout(layout);
      table.weight().value().SetGrad(Spread(world, layout.ToString(), {2, 3}, {1, 1, 1, 2, 3, 3}));
      EXPECT_EQ(nn::ClipGradientNorm(table.Parameters(), 10, {.ranks = world.ranks()}), 5)
          << layout;
    }
  });
}

TEST(Optimizers, KeepStepsTooSmallForBf16AndFollowAWeightThatIsOverwritten) {
  OnceOnRanks(1, [](World& world) {
    nn::Embedding table(world, 1, 1, nn::Constant(1));
    table.SetDType(DType::kBF16);
    nn::Sgd sgd(table.Parameters(), {.learning_rate = 0x1p-12});
    const DTensor weight = table.weight().value();
    Backward(weight);
    for (int step = 0; step < 256; ++step) sgd.Step();
    EXPECT_EQ(Item(weight), 1 - 0x1p-4);
    weight.local().Fill(8);
    sgd.Step();
    EXPECT_EQ(Item(weight), 8);
    EXPECT_TRUE(ThrowsWith([&] { nn::AdamW(table.Parameters(), {.beta2 = 1}); }, "beta2 is 1"));
    table.weight().SetLayout(L("tp=1:S(0)"));
    EXPECT_TRUE(ThrowsWith([&] { sgd.State(); }, "make the optimiser after Parallelize"));
  });
}

}  // namespace
}  // namespace dtensor::testing
