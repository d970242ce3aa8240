// Activation checkpointing, gradient accumulation, Muon and schedules.

#include "dtensor/dtensor.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

class NoisyBlock : public nn::Sequential {
 public:
  explicit NoisyBlock(World& world) : Sequential(world) {
    Add<nn::Mlp>("mlp", 5, 7);
    Add<nn::Dropout>("dropout", 0.3);
  }
};

struct NoisyModel {
  NoisyModel(World& world, std::string_view mesh_text, std::string_view checkpointed = {},
             const nn::ParallelOptions& options = {})
      : model(world), mesh(OrThrow(DeviceMesh::Parse(mesh_text))) {
    DefaultRandomStream(world) = {.seed = 3};
    for (const char* name : {"0", "1", "2"}) model.Add<NoisyBlock>(name);
    if (!checkpointed.empty()) model.CheckpointActivations(checkpointed);
    nn::Parallelize(
        model, mesh,
        {{"**.up_proj", nn::ColwiseParallel()}, {"**.down_proj", nn::RowwiseParallel()}}, options);
  }

  DTensor Input() const {
    const DTensor x =
        OrThrow(DTensor::Empty(model.world(), {9, 5}, DType::kF32, nn::BatchLayout(mesh)));
    RandomStream stream;
    FillNormal(x, 0, 3, &stream);
    return x;
  }

  // Returns the bytes that this rank received.
  int64_t Step(int microbatches) {
    std::vector<nn::Values> parts = nn::SplitBatch(Input(), microbatches);
    // So that Backward needs every weight, the first layer's too.
    for (nn::Values& part : parts) {
      if (model.stages() == nullptr) part.positional[0] = part[0].RequireGrad();
    }
    model.ZeroGrad();
    const Trace trace(model.world());
    nn::ForwardBackward(model, parts, [](const nn::Values& outputs, const nn::Values&) {
      return Sum(Dropout(outputs[0], 0.5));
    });
    int64_t bytes = 0;
    for (const Trace::Record& record : trace.records()) bytes += record.bytes_received;
    return bytes;
  }

  nn::Sequential model;
  DeviceMesh mesh;
};

void ExpectSameGradients(nn::Module& found, nn::Module& expected, double tolerance) {
  for (const auto& [name, parameter] : found.Parameters()) {
    if (!parameter->layout()->mesh().Contains(found.world().rank())) continue;
    EXPECT_TRUE(IsClose(*parameter->grad(),
                        OrThrow(expected.FindParameter(name).grad()->FullTensor()), tolerance))
        << name;
  }
}

TEST(ActivationCheckpoint, KeepsEveryBitWithDropoutAndFsdpAndGathersNoMore) {
  OnceOnRanks(4, [](World& world) {
    for (const char* mesh : {"fsdp=2,tp=2", "fsdp=4"}) {
      NoisyModel plain(world, mesh);
      plain.Step(1);
      const int64_t bytes = plain.Step(2);
      const RandomStream after = DefaultRandomStream(world);
      // The second has checkpoints within checkpoints.
      for (const char* pattern : {"*", "**"}) {
        NoisyModel checkpointed(world, mesh, pattern);
        checkpointed.Step(1);
        const int64_t its_bytes = checkpointed.Step(2);
        ExpectSameGradients(checkpointed.model, plain.model, 0);
        EXPECT_EQ(DefaultRandomStream(world).draws, after.draws);
        if (plain.mesh.ndim() == 1 && pattern[1] != '*') {
          EXPECT_EQ(its_bytes, bytes);
        }
      }
    }
  });
}

TEST(ActivationCheckpoint, FreesWhatOperatorsSaveAndReplaysAnyStream) {
  OnceOnRanks(1, [](World& world) {
    const DTensor x = LocalOf(world, {64}, Floats(64, 1)).RequireGrad(), captured = x * 2;
    RandomStream stream;
    const DTensor y = ActivationCheckpoint(
        [&](const std::vector<DTensor>& inputs) {
          const DTensor dropped = Dropout(inputs[0], 0.5, &stream);
          return std::vector{dropped * captured};
        },
        {x})[0];
    Backward(Sum(y));
    EXPECT_EQ(stream.draws, 1);
    EXPECT_EQ(ValuesOf(*x.grad()), ValuesOf(y * 2));

    bool is_freed = false;
    Floats memory(64, 3);
    const DTensor z = ActivationCheckpoint(
        [&](const std::vector<DTensor>& inputs) {
          const Tensor::BorrowOptions options{.release = [&] { is_freed = true; }};
          return std::vector{inputs[0] *
                             DTensor::Local(world, OrThrow(Tensor::Borrow(memory.data(), {64},
                                                                          DType::kF32, options)))};
        },
        {x})[0];
    EXPECT_TRUE(is_freed);
  });
}

TEST(ActivationCheckpoint, RefusesASecondRunThatWouldDiffer) {
  OnceOnRanks(2, [](World& world) {
    const auto after =
        [&](const std::function<void(std::optional<NoisyModel>&, const DTensor&)>& change) {
          std::optional<NoisyModel> noisy(std::in_place, world, "fsdp=2", "*");
          const DTensor x = noisy->Input(), loss = Sum(noisy->model(x));
          change(noisy, x);
          return FailureOf([&] { Backward(loss); });
        };
    EXPECT_TRUE(FailsWith(after([](auto& noisy, auto&) { noisy->model.SetTraining(false); }),
                          "did something else"));
    EXPECT_TRUE(FailsWith(after([](auto&, auto& x) { x.local().Fill(0); }), "has been written to"));
    EXPECT_TRUE(
        FailsWith(after([](auto& noisy, auto&) {
                    noisy->model.FindParameter("2.mlp.up_proj.weight").value().local().Fill(0);
                  }),
                  "has been written to"));
    EXPECT_TRUE(FailsWith(after([](auto& noisy, auto&) { noisy.reset(); }), "has been destroyed"));
  });
}

TEST(Microbatches, DrawTheSameDropoutOnAnyMesh) {
  OnceOnRanks(6, [](World& world) {
    NoisyModel alone(world, absl::StrCat("dp=1@", world.rank()));
    for (int step = 0; step < 2; ++step) alone.Step(4);
    for (const char* mesh : {"pp=3,tp=2", "fsdp=3,pp=2"}) {
      NoisyModel spread(world, mesh, "1");
      for (int step = 0; step < 2; ++step) spread.Step(4);
      ExpectSameGradients(spread.model, alone.model, 1e-5);
    }
  });
}

TEST(Microbatches, MoveNoMoreBytesThanOneBatch) {
  OnceOnRanks(2, [](World& world) {
    NoisyModel replicated(world, "dp=2"),
        sharded(world, "fsdp=2", {}, {.reshard_after_forward = false});
    for (NoisyModel* noisy : {&replicated, &sharded}) {
      noisy->Step(1);
      const int64_t bytes = noisy->Step(1);
      EXPECT_GT(bytes, 1000);
      EXPECT_EQ(noisy->Step(4), bytes);
    }
  });
}

TEST(AccumulateGradients, SumsInF32AndHidesUnfinishedGradients) {
  OnceOnRanks(2, [](World& world) {
    const DTensor w =
        OrThrow(DTensor::Full(world, {1}, 1, DType::kBF16, L("dp=2:R"))).RequireGrad();
    const DTensor x = OrThrow(DTensor::Full(world, {2}, 1, DType::kBF16, L("dp=2:S(0)")));
    const Trace trace(world);
    AccumulateGradients([&] {
      for (int i = 0; i < 320; ++i) Backward(w * x, x);
      EXPECT_TRUE(ThrowsWith([&] { w.grad(); }, "not whole until"));
    });
    EXPECT_EQ(trace.records().size(), 1);
    EXPECT_EQ(ValuesOf(*w.grad()), Floats{640});
  });
}

const Tensor& OptimizerFixture(const std::string& name) {
  return Fixtures("causal_lms").at("optimizers." + name);
}

TEST(Muon, StepsAsPyTorchsInBf16InAnyLayout) {
  OnceOnRanks(4, [](World& world) {
    const std::pair<std::string, nn::MuonOptions> cases[] = {
        {"muon", {.learning_rate = 0.1, .dtype = DType::kBF16}},
        {"plain_muon",
         {.learning_rate = 0.1, .momentum = 0.5, .nesterov = false, .dtype = DType::kBF16}}};
    for (const auto& [name, options] : cases) {
      for (const char* layout : {"a=1@2:R", "a=4:R", "a=2,b=2:S(1),S(0)"}) {
        const auto weight = std::make_shared<nn::Parameter>(world, Shape{9, 4}, nn::Constant(1));
        weight->SetLayout(L(layout));
        nn::Muon muon({{"w", weight}}, options);
        for (int step = 0; step < 3; ++step) {
          const Tensor gradient =
              OptimizerFixture("gradients").Slice(0, step, step + 1).View({9, 4});
          weight->value().SetGrad(OrThrow(DTensor::FromWhole(world, gradient, L(layout))));
          muon.Step();
        }
        // Three steps of about 0.1, each through fifteen roundings to 8 bits.
        EXPECT_TRUE(IsClose(weight->value(), OptimizerFixture(name), 0x1p-7))
            << name << " on " << layout;
      }
    }
    nn::Linear linear(world, 2, 2);
    EXPECT_TRUE(ThrowsWith([&] { nn::Muon(linear.Parameters()); }, "give it to AdamW"));
  });
}

TEST(LearningRateSchedule, HasTheRatesOfTransformers) {
  using Schedule = nn::LearningRateSchedule;
  const std::pair<std::string, Schedule> cases[] = {
      {"linear", {2, 3, 12, Schedule::Decay::kLinear}},
      {"cosine_with_min_lr", {.peak = 2, .warmup_steps = 3, .total_steps = 12, .final_rate = 0.5}},
      {"warmup_stable_decay", {.peak = 2, .warmup_steps = 3, .total_steps = 12, .decay_steps = 4}}};
  for (const auto& [name, schedule] : cases) {
    for (int64_t step = 0; step <= 12; ++step)
      EXPECT_NEAR(schedule(step), OptimizerFixture(name).At({step}).ToDouble(), 1e-6)
          << name << " " << step;
  }
  EXPECT_EQ((Schedule{.peak = 2, .warmup_steps = 3}(99)), 2);
  EXPECT_TRUE(ThrowsWith([] { Schedule{.peak = 1, .warmup_steps = 3, .total_steps = 2}(0); },
                         "has no step 0"));
}

}  // namespace
}  // namespace dtensor::testing
