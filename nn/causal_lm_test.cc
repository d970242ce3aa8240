// Today's models on meshes that combine every axis, against transformers and PyTorch's optimisers.

#include "dtensor/examples/causal_lm.h"

#include <deque>

#include "dtensor/nn/internal/schedule.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

const Tensor& LmFixture(const std::string& name) { return Fixtures("causal_lms").at(name); }

struct LmRun {
  std::string kind;
  std::string mesh;
  bool is_sequence_parallel = false;
  bool is_checkpointed = false;
  bool is_float8 = false;
};

struct TinyLm {
  static constexpr int kMicrobatches = 3;

  TinyLm(World& world, const LmRun& run) : model(world, causal_lm::Config(FolderOf(run))) {
    const DeviceMesh mesh = OrThrow(DeviceMesh::Parse(run.mesh));
    if (run.is_float8) nn::ConvertToFloat8(model, {.gather_weight_as_float8 = true});
    if (run.is_checkpointed) model.CheckpointActivations("model.layers.*");
    nn::Parallelize(model, mesh, model.Plan(run.is_sequence_parallel));
    model.LoadFolder(FolderOf(run));
    const auto part = [&](const std::string& name) {
      return OrThrow(DTensor::FromWhole(world, LmFixture("batch." + name), nn::BatchLayout(mesh)));
    };
    batch.positional = {part("tokens")};
    for (const char* name : {"targets", "positions", "padding_mask", "sequence_lengths"})
      batch.named.emplace(name, part(name));
  }

  static std::string FolderOf(const LmRun& run) { return "testing/golden/causal_lms/" + run.kind; }

  DTensor ForwardBackward() {
    model.ZeroGrad();
    const int64_t targets = std::ranges::count(LmFixture("batch.padding_mask").ToVector<int>(), 1);
    return nn::ForwardBackward(model, nn::SplitBatch(batch, kMicrobatches),
                               model.Loss(targets, kMicrobatches));
  }

  causal_lm::Model model;
  nn::Values batch = {{}, {}};
};

void OnMeshOf(const LmRun& run, const RankBody& body) {
  OnceOnRanks(OrThrow(DeviceMesh::Parse(run.mesh)).size(), [&](World& world) {
    SCOPED_TRACE(run.kind + " on " + run.mesh);
    body(world);
  });
}

const LmRun kLmRuns[] = {
    {"qwen3_moe", "pp=2,ep=2,tp=2", true, true},
    {"llama", "tp=1"},
    {"llama", "pp=3,cp=2"},
    {"qwen3", "tp=2,cp=3", true},
    {"qwen3", "fsdp=2,pp=2", false, true},
    {"qwen3_moe", "dp=1"},
    {"qwen3_moe", "ep=6"},
    {"qwen3_moe", "fsdp=2,cp=2,ep=2", false, true},
    {"qwen3_moe", "dp=2,pp=3"},
};

TEST(CausalLm, HasTheLogitsLossAndGradientsOfTransformers) {
  for (size_t i = 0; i < std::size(kLmRuns); i += SweepStride()) {
    const LmRun& run = kLmRuns[i];
    OnMeshOf(run, [&](World& world) {
      TinyLm tiny(world, run);
      const DTensor is_token = Reshape(tiny.batch["padding_mask"], {5, 11, 1});
      EXPECT_TRUE(IsClose(Where(is_token, tiny.model(tiny.batch), 0),
                          LmFixture(run.kind + ".logits"), 1e-5));
      EXPECT_TRUE(IsClose(tiny.ForwardBackward(), LmFixture(run.kind + ".loss"), 1e-5));
      for (const auto& [name, parameter] : tiny.model.Parameters()) {
        if (!parameter->layout()->mesh().Contains(world.rank())) continue;
        EXPECT_TRUE(
            IsClose(*parameter->grad(), LmFixture(run.kind + ".gradient." + name), 1e-5, 0.01))
            << name;
      }
    });
  }
}

TEST(CausalLm, TrainsAsUnderMuonAndAdamWAndResumesOnAnotherMesh) {
  const auto train = [](World& world, const LmRun& run, int64_t first, int64_t end) {
    TinyLm tiny(world, run);
    std::vector<nn::NamedParameter> matrices, others;
    for (const nn::NamedParameter& named : tiny.model.Parameters()) {
      const bool is_matrix =
          named.name.starts_with("model.layers") && named.parameter->shape().size() > 1;
      (is_matrix ? matrices : others).push_back(named);
    }
    nn::Muon muon(matrices, {.matches_adamw = true});
    nn::AdamW adamw(others);
    StateDict state = tiny.model.State();
    state.merge(muon.State());
    state.merge(adamw.State());
    if (first > 0) OrThrow(LoadStateDictInto(world, TempPath("lm"), state));
    const nn::LearningRateSchedule schedule{.peak = 0.02, .warmup_steps = 1, .total_steps = 5};
    std::vector<double> curve;
    for (int64_t step = first; step < end; ++step) {
      curve.insert(curve.end(), {Item(tiny.ForwardBackward()),
                                 nn::ClipGradientNorm(tiny.model.Parameters(), 1)});
      for (nn::Optimizer* optimizer : std::initializer_list<nn::Optimizer*>{&muon, &adamw}) {
        optimizer->SetLearningRate(schedule(step));
        optimizer->Step();
      }
    }
    EXPECT_TRUE(IsClose(Tensor::FromVector({end - first, 2}, curve),
                        LmFixture(run.kind + ".losses_and_norms").Slice(0, first, end), 1e-4));
    if (first == 0) OrThrow(SaveStateDict(world, TempPath("lm"), state, {.sync = false}));
  };
  OnceOnRanks(8, [&](World& world) {
    train(world, {"qwen3_moe", "pp=2,ep=2,tp=2"}, 0, 3);
    train(world, {"qwen3_moe", "fsdp=4,cp=2"}, 3, 5);
  });
}

TEST(CausalLm, GivesOneRanksFloat8LossAndGradientsOnEveryAxis) {
  for (const char* mesh : {"pp=2,ep=2,tp=2", "fsdp=2,cp=2"}) {
    const LmRun run{"qwen3_moe", mesh, false, /*is_checkpointed=*/true, /*is_float8=*/true};
    OnMeshOf(run, [&](World& world) {
      TinyLm alone(world, {run.kind, absl::StrCat("dp=1@", world.rank()), false, false, true}),
          spread(world, run);
      const double loss = Item(alone.ForwardBackward());
      EXPECT_GT(std::abs(loss - LmFixture("qwen3_moe.loss").At({}).ToDouble()), 1e-4);
      EXPECT_NEAR(Item(spread.ForwardBackward()), loss, 1e-5 * loss);
      for (const auto& [name, parameter] : spread.model.Parameters()) {
        if (!parameter->layout()->mesh().Contains(world.rank())) continue;
        EXPECT_TRUE(
            IsClose(*parameter->grad(), alone.model.FindParameter(name).grad()->local(), 1e-4))
            << name;
      }
    });
  }
}

// Plays all the stages' actions, with hand-overs that block until both ends are at them.
TEST(Pipeline, ScheduleNeverDeadlocksAndHoldsFewMicrobatches) {
  using nn::PipelineAction;
  for (int stages = 2; stages <= 7; ++stages) {
    for (int count = 1; count <= 12; ++count) {
      std::vector<std::deque<PipelineAction>> left;
      for (int stage = 0; stage < stages; ++stage) {
        const auto actions = nn::OneForwardOneBackward(stages, count, stage);
        left.emplace_back(actions.begin(), actions.end());
      }
      // By stage: passes made, and hand-overs received.
      std::vector<int> forwards(stages), backwards(stages), inputs(stages), gradients(stages);
      inputs.front() = gradients.back() = count;
      for (int stage = 0; stage < stages; ++stage) {
        if (left[stage].empty()) continue;
        const PipelineAction action = left[stage].front();
        if (action.kind == PipelineAction::kForward) {
          ASSERT_EQ(action.forward, forwards[stage]++);
          ASSERT_LT(action.forward, inputs[stage]);
          ASSERT_LE(forwards[stage] - backwards[stage], stages - stage);
        } else if (action.kind == PipelineAction::kBackward) {
          ASSERT_EQ(action.backward, backwards[stage]++);
          ASSERT_LT(action.backward, std::min(gradients[stage], forwards[stage]));
        } else {
          if (action.link != stage || left[stage + 1].at(0).link != stage) continue;
          ASSERT_EQ(left[stage + 1].front().forward, action.forward);
          ASSERT_EQ(left[stage + 1].front().backward, action.backward);
          ASSERT_LT(action.forward, forwards[stage]);
          ASSERT_LT(action.backward, backwards[stage + 1]);
          inputs[stage + 1] += action.forward >= 0;
          gradients[stage] += action.backward >= 0;
          left[stage + 1].pop_front();
        }
        left[stage].pop_front();
        stage = -1;
      }
      EXPECT_EQ(backwards, std::vector(stages, count)) << stages << " stages";
    }
  }
}

TEST(Pipeline, RefusesBadInputOnEveryRank) {
  OnceOnRanks(4, [](World& world) {
    const auto fails = [&](const char* kind, const char* mesh) {
      return FailureOf([&] { TinyLm(world, {kind, mesh}); });
    };
    EXPECT_TRUE(FailsWith(fails("llama", "pp=4"), "4 stages and only 3 layers"));
    EXPECT_TRUE(FailsWith(fails("llama", "ep=4"), "has no experts to cut"));
    const DeviceMesh mesh = OrThrow(DeviceMesh::Parse("pp=2,dp=2"));
    nn::Mlp mlp(world, 2, 2);
    EXPECT_TRUE(
        ThrowsWith([&] { nn::Parallelize(mlp, mesh, {}); }, "derive it from nn::Sequential"));
    causal_lm::Model model(world, causal_lm::Config(TinyLm::FolderOf({"llama"})));
    const auto starting = [&](const std::vector<std::string>& starts) {
      return FailureOf([&] { nn::Parallelize(model, mesh, {}, {.stage_starts = starts}); });
    };
    EXPECT_TRUE(FailsWith(starting({"model.embed_tokens"}), "leaves the one before with no layer"));
    EXPECT_TRUE(FailsWith(starting({"head"}), "which is no layer"));
    EXPECT_TRUE(FailsWith(starting({"model.norm", "lm_head"}), "2 names for 2 stages"));

    TinyLm tiny(world, {"llama", "pp=2,dp=2"});
    EXPECT_TRUE(ThrowsWith([&] { nn::SplitBatch(tiny.batch, 6); }, "can't make 6 microbatches"));
    EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(tiny.model(tiny.batch))); }, "nn::ForwardBackward"));
    EXPECT_TRUE(ThrowsWith([&] { tiny.model(LocalOf(world, {1}, {0})); }, "as by BatchLayout"));
    EXPECT_TRUE(IsClose(tiny.ForwardBackward(), LmFixture("llama.loss"), 1e-5));
  });
}

TEST(Pipeline, TellsEveryStageOfOnesFailure) {
  const auto body = [](World& world) {
    TinyLm tiny(world, {"llama", "pp=3"});
    int calls = 0;
    const auto loss = [&](const nn::Values& outputs, const nn::Values&) {
      return ++calls < 2 ? Sum(outputs[0]) : outputs[0];
    };
    const absl::Status failure =
        FailureOf([&] { nn::ForwardBackward(tiny.model, nn::SplitBatch(tiny.batch, 5), loss); });
    EXPECT_TRUE(FailsWith(Outcome(world, failure), "reduce it to one element"));
  };
  EXPECT_FALSE(TryOnRanks(3, body, EveryWay().back()).ok());
}

}  // namespace
}  // namespace dtensor::testing
