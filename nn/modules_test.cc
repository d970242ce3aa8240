#include <cmath>

#include "absl/strings/str_join.h"
#include "dtensor/dtensor.h"
#include "dtensor/tensor/internal/math/math.h"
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
    EXPECT_TRUE(refuses("x=1,y=2", {}, "axis 'x' is not tp, fsdp, ep, cp, pp, dp or replica"));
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
      parameter->value().local().Fill(parameter.get() == &unmarked ? rank - rank % 4 : rank);
      parameter->value().SetGrad(LocalOf(world, {1, 1}, {1}));
    }
    const std::byte* address = over_tp.value().local().bytes();
    nn::SyncSharedParameters(model, sharding);
    EXPECT_EQ(over_tp.value().local().bytes(), address);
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

TEST(ManualSharding, NamesAParameterWhoseMarksDontFitWhatTheRanksDo) {
  OnceOnRanks(2, [](World& world) {
    const nn::ManualSharding sharding{MeshOf("tp=2"), {"tp"}};
    nn::Linear model(world, 1, 1, {.bias = false});
    nn::Parameter& weight = model.weight();
    weight.value().local().Fill(world.rank());
    EXPECT_TRUE(ThrowsWith([&] { nn::SyncSharedParameters(model, sharding); },
                           "'weight' is unmarked, and differs along tp; set its shared_over"));
    EXPECT_EQ(Item(weight.value()), world.rank());

    Backward(model(LocalOf(world, {1}, {3.0f + static_cast<float>(world.rank())})));
    constexpr std::string_view kWords = "gradient of 'weight' differs along tp; add to its";
    EXPECT_TRUE(ThrowsWith([&] { nn::SumSharedGradients(model, sharding.mesh); }, kWords));
    EXPECT_TRUE(ThrowsWith(
        [&] { nn::ClipGradientNorm(model.Parameters(), 9, {.manual = sharding}); }, kWords));
    // Data parallelism is the caller's.
    nn::SumSharedGradients(model, MeshOf("dp=2"));

    weight.shared_over.emplace();
    nn::SyncSharedParameters(model, sharding);
    nn::SumSharedGradients(model, sharding.mesh);
    EXPECT_EQ(nn::ClipGradientNorm(model.Parameters(), 9), 5);

    weight.shared_over.reset();
    weight.gradient_summed_over = {"tp"};
    nn::SyncSharedParameters(model, sharding);
    nn::SumSharedGradients(model, sharding.mesh);
    EXPECT_TRUE(ThrowsWith([&] { nn::SumSharedGradients(model, sharding.mesh); },
                           "'weight' has been summed already"));
    EXPECT_EQ(Item(weight.value()), 0);
    EXPECT_EQ(Item(*weight.grad()), 7);

    // Zeroing it in place clears it too, also on a rank that then adds nothing.
    weight.grad()->local().Fill(0);
    if (world.rank() == 1) Backward(model(LocalOf(world, {1}, {5})));
    nn::SumSharedGradients(model, sharding.mesh);
    EXPECT_EQ(Item(*weight.grad()), 5);
    Backward(model(LocalOf(world, {1}, {1})));
    EXPECT_TRUE(ThrowsWith([&] { nn::SumSharedGradients(model, sharding.mesh); },
                           "'weight' has been summed already"));
  });
}

TEST(ManualSharding, SumsWithoutASyncBesideAnAxisOfDataOrOfStages) {
  OnceOnRanks(4, [](World& world) {
    const bool is_second = world.rank() >= 2;
    for (const bool has_stages : {false, true}) {
      const DeviceMesh mesh = MeshOf(has_stages ? "pp=2,model=2" : "data=2,model=2");
      nn::Linear model(world, 1, 1, {.bias = !has_stages || is_second});
      model.weight().gradient_summed_over = {"model"};
      const DTensor x = LocalOf(world, {1}, {static_cast<float>(world.rank())});
      Backward(model(x) * (is_second ? 2 : 1));
      nn::SumSharedGradients(model, mesh);
      EXPECT_EQ(Item(*model.weight().grad()), is_second ? 2 * (2 + 3) : 0 + 1);
      if (has_stages) continue;
      model.ZeroGrad();
      Backward(model(x) * world.rank());
      EXPECT_TRUE(
          ThrowsWith([&] { nn::SumSharedGradients(model, mesh); }, "'bias' differs along model;"));
    }
  });
}

TEST(Parallelize, GivesRanksWithDifferentSeedsOneModel) {
  OnceOnRanks(2, [](World& world) {
    const auto alone = Seeded<nn::Linear>(world, 2, 2);
    DefaultRandomStream(world) = {.seed = 1 + static_cast<uint64_t>(world.rank())};
    nn::Linear spread(world, 2, 2);
    nn::Parallelize(spread, MeshOf("dp=2"), {});
    EXPECT_EQ(ValuesOf(spread.weight().value()), ValuesOf(alone->weight().value()));

    DefaultRandomStream(world) = {.seed = 1 + static_cast<uint64_t>(world.rank())};
    nn::Linear by_hand(world, 2, 2);
    by_hand.weight().SetLayout(L("dp=2:R"));
    EXPECT_EQ(ValuesOf(by_hand.weight().value()), ValuesOf(alone->weight().value()));
  });
}

// A model with dropout, and a learning rate that halves at each step.
struct Trainer {
  Trainer(World& world, std::string_view mesh_text, uint64_t seed) : mesh(MeshOf(mesh_text)) {
    DefaultRandomStream(world) = {.seed = seed};
    model.emplace(world);
    nn::Parallelize(*model, mesh, {});
    // Two, as for parameters with and without weight decay.
    std::vector<nn::NamedParameter> parameters = model->Parameters();
    sgd.emplace(std::vector{parameters.back()}, nn::SgdOptions{.learning_rate = 0.5});
    parameters.pop_back();
    adamw.emplace(parameters, nn::AdamWOptions{.learning_rate = 0.125});
    state = model->State();
    state.merge(sgd->State());
    state.merge(adamw->State());
  }

  Floats Train(int steps) {
    const DTensor ids = OrThrow(
        DTensor::FromWhole(model->world(), Tensor::FromVector<int64_t>({2, 3}, {0, 6, 3, 1, 5, 2}),
                           nn::BatchLayout(mesh)));
    Floats losses;
    for (int step = 0; step < steps; ++step) {
      model->ZeroGrad();
      const DTensor loss = CrossEntropy((*model)(ids), ids);
      Backward(loss);
      for (nn::Optimizer* optimizer : std::vector<nn::Optimizer*>{&*sgd, &*adamw}) {
        optimizer->Step();
        optimizer->SetLearningRate(optimizer->learning_rate() / 2);
      }
      losses.push_back(ValuesOf(loss)[0]);
    }
    return losses;
  }

  DeviceMesh mesh;
  std::optional<Tied> model;
  std::optional<nn::Sgd> sgd;
  std::optional<nn::AdamW> adamw;
  StateDict state;
};

TEST(Optimizers, ResumeWithDropoutAndAScheduleAsIfTheyHadNeverStopped) {
  const std::string path = TempPath("run");
  const auto uninterrupted = [](World& world) {
    Trainer trainer(world, "fsdp=2", 3);
    trainer.Train(2);
    return trainer.Train(3);
  };
  OnceOnRanks(2, [&](World& world) {
    Trainer first(world, "fsdp=2", 3);
    first.Train(2);
    OrThrow(SaveStateDict(world, path, first.state, {.sync = false}));
    const Floats expected = uninterrupted(world);
    Trainer second(world, "fsdp=2", 4);
    OrThrow(LoadStateDictInto(world, path, second.state));
    EXPECT_EQ(second.Train(3), expected);
    second.model->Load(path);
  });
  OnceOnRanks(3, [&](World& world) {
    Trainer resumed(world, "dp=3", 5);
    OrThrow(LoadStateDictInto(world, path, resumed.state));
    const Floats found = resumed.Train(3);
    if (world.rank() == 2) return;
    EXPECT_TRUE(IsClose(Tensor::FromVector({3}, found),
                        Tensor::FromVector({3}, uninterrupted(world)), 1e-5));
  });
}

TEST(Optimizers, KeepEachRanksOwnRandomStream) {
  const std::string path = TempPath("run");
  OnceOnRanks(2, [&](World& world) {
    const auto rank = static_cast<uint64_t>(world.rank());
    const Trainer first(world, "dp=2", 3);
    DefaultRandomStream(world) = {.seed = ~rank, .draws = 10 + rank};
    OrThrow(SaveStateDict(world, path, first.state, {.sync = false}));
    const Trainer second(world, "fsdp=2", 4);
    OrThrow(LoadStateDictInto(world, path, second.state));
    EXPECT_EQ(DefaultRandomStream(world).seed, ~rank);
    EXPECT_EQ(DefaultRandomStream(world).draws, 10 + rank);
    Trainer other(world, "dp=1,tp=2", 4);
    EXPECT_TRUE(FailsWith(LoadStateDictInto(world, path, other.state), "different random streams"));
    other.state.erase("optimizer.random_stream");
    EXPECT_OK(LoadStateDictInto(world, path, other.state));
  });
}

TEST(Optimizers, KeepRandomStreamsUnderAPrefixThatMayDifferByRank) {
  const std::string path = TempPath("run");
  OnceOnRanks(2, [&](World& world) {
    const auto rank = static_cast<uint64_t>(world.rank());
    for (const bool has_stages : {false, true}) {
      nn::Linear layer(world, 2, 2);
      nn::Parallelize(layer, MeshOf("dp=2"), {});
      if (has_stages) {
        for (const auto& [name, parameter] : layer.Parameters())
          parameter->SetLayout(OrThrow(Layout::Replicated({world.rank()})));
      }
      nn::AdamW optimizer(layer.Parameters());
      StateDict state;
      for (const auto& [name, tensor] : optimizer.State())
        state.emplace(absl::StrCat("stage", has_stages ? rank : 0, ".", name), tensor);
      DefaultRandomStream(world) = {.seed = 5 + rank, .draws = 10 + rank};
      OrThrow(SaveStateDict(world, path, state, {.overwrite = true, .sync = false}));
      DefaultRandomStream(world) = {};
      OrThrow(LoadStateDictInto(world, path, state));
      EXPECT_EQ(DefaultRandomStream(world).seed, 5 + rank);
      EXPECT_EQ(DefaultRandomStream(world).draws, 10 + rank);
    }
  });
}

TEST(Optimizers, ResumeFromAStateWithNoRandomStreamOrLearningRate) {
  OnceOnRanks(1, [](World& world) {
    nn::Linear layer(world, 3, 2);
    nn::AdamW optimizer(layer.Parameters(), {.learning_rate = 0.125});
    StateDict state = layer.State();
    state.merge(optimizer.State());
    DefaultRandomStream(world) = {.seed = 9, .draws = 4};
    OrThrow(LoadStateDictInto(world, "testing/golden/version_1/training", state));
    EXPECT_EQ(DefaultRandomStream(world).draws, 4);
    // The losses with which the release that saved it went on.
    for (const double expected : {1.53854537, 1.28947163, 1.05553567}) {
      optimizer.ZeroGrad();
      const DTensor loss =
          Sum(Pow(layer(DTensor::Local(world, Tensor::Iota({2, 3}, DType::kF32))), 2));
      EXPECT_NEAR(Item(loss), expected, 1e-5);
      Backward(loss);
      optimizer.Step();
    }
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

TEST(Optimizers, FollowAWriteThatNobodyMarked) {
  OnceOnRanks(1, [](World& world) {
    for (const DType dtype : {DType::kBF16, DType::kF16}) {
      nn::Embedding table(world, 1, 37, nn::Constant(1));
      table.SetDType(dtype);
      // With a gradient of 1, each step of either takes the learning rate off.
      nn::Sgd sgd(table.Parameters(), {.learning_rate = 0x1p-14});
      nn::AdamW adamw(table.Parameters(), {.learning_rate = 0x1p-14, .weight_decay = 0});
      const DTensor weight = table.weight().value();
      Backward(Sum(weight));
      for (nn::Optimizer* optimizer : std::vector<nn::Optimizer*>{&sgd, &adamw}) {
        weight.local().Fill(1);
        for (int step = 0; step < 128; ++step) {
          // As through data() or DLPack.
          if (step == 64) math::Map(weight.local().Slice(1, 1, 36), math::Function::kCopy, 0.5);
          optimizer->Step();
        }
        Floats expected(37, 0.5 - 0x1p-8);
        expected.front() = expected.back() = 1 - 0x1p-7;
        EXPECT_EQ(ValuesOf(weight), expected);
      }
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
