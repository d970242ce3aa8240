// A whole model on many meshes, against transformers and PyTorch's optimisers.

#include "dtensor/examples/llama.h"

#include "absl/strings/str_cat.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

// Nothing divides evenly: not the batch, the positions, the vocabulary or the key heads.
const llama::Config kTinyLlama{.vocabulary = 19,
                               .width = 12,
                               .hidden_width = 11,
                               .attention = {.heads = 6, .key_heads = 3, .head_dim = 4}};

struct Parallelism {
  std::string mesh;
  bool is_sequence_parallel = false;
  nn::ParallelOptions options = {};
};

const Parallelism kParallelisms[] = {
    {"tp=1"},
    {"tp=2"},
    {"tp=4", true},
    {"dp=2"},
    {"fsdp=4"},
    {"dp=2,tp=2"},
    {"tp=2,fsdp=2", true},
    {"a=2,b=2,c=2",
     true,
     {.tensor_axis = "c", .fully_sharded_axes = {"b"}, .reshard_after_forward = false}}};

struct TinyLlama {
  TinyLlama(World& world, const Parallelism& parallelism, DType dtype = DType::kF32)
      : mesh(OrThrow(DeviceMesh::Parse(parallelism.mesh))),
        model(world, kTinyLlama),
        tokens(OrThrow(DTensor::FromWhole(world, Fixtures("llama").at("tokens"),
                                          nn::BatchLayout(mesh, parallelism.options)))) {
    nn::Parallelize(model, mesh, llama::ModelPlan({parallelism.is_sequence_parallel}),
                    parallelism.options);
    model.Load(FixturePath("llama"));
    model.SetDType(dtype);
  }

  DTensor Logits() { return model(Slice(tokens, 1, 0, -1)); }
  DTensor Loss() { return CrossEntropy(Logits(), Slice(tokens, 1, 1, 8)); }

  // Each step's loss and gradient norm.
  Tensor Train(nn::Optimizer& optimizer, int64_t steps) {
    std::vector<double> curve;
    for (int64_t step = 0; step < steps; ++step) {
      optimizer.ZeroGrad();
      const DTensor loss = Loss();
      Backward(loss);
      curve.insert(curve.end(), {Item(loss), nn::ClipGradientNorm(model.Parameters(), 2)});
      optimizer.Step();
    }
    return Tensor::FromVector({steps, 2}, curve);
  }

  DeviceMesh mesh;
  llama::Model model;
  DTensor tokens;
};

void OnEveryMesh(const std::function<void(World&, const Parallelism&)>& body) {
  for (const Parallelism& parallelism : kParallelisms) {
    OnceOnRanks(OrThrow(DeviceMesh::Parse(parallelism.mesh)).size(), [&](World& world) {
      SCOPED_TRACE(parallelism.mesh);
      body(world, parallelism);
    });
  }
}

constexpr nn::AdamWOptions kAdamW{.learning_rate = 0.01, .weight_decay = 0.1};

TEST(Llama, HasTheLogitsAndGradientsOfTransformersWithNoImplicitMove) {
  OnEveryMesh([](World& world, const Parallelism& parallelism) {
    TinyLlama tiny(world, parallelism);
    const StrictScope strict;
    EXPECT_TRUE(IsClose(tiny.Logits(), Fixtures("llama").at("logits"), 1e-5));
    Backward(tiny.Loss());
    for (const auto& [name, parameter] : tiny.model.Parameters()) {
      EXPECT_TRUE(IsClose(*parameter->grad(), Fixtures("llama").at("gradient." + name), 1e-5))
          << name;
      EXPECT_EQ(parameter->grad()->layout(), *parameter->layout());
    }
  });
}

TEST(Llama, TrainsAsUnderPyTorchsOptimisers) {
  OnEveryMesh([](World& world, const Parallelism& parallelism) {
    TinyLlama first(world, parallelism), second(world, parallelism);
    nn::AdamW adamw(first.model.Parameters(), kAdamW);
    EXPECT_TRUE(
        IsClose(first.Train(adamw, 5), Fixtures("llama").at("adamw.losses_and_norms"), 1e-4));
    nn::Sgd sgd(second.model.Parameters(),
                {.learning_rate = 0.1, .momentum = 0.9, .weight_decay = 0.01});
    EXPECT_TRUE(IsClose(second.Train(sgd, 5), Fixtures("llama").at("sgd.losses_and_norms"), 1e-4));
  });
}

TEST(Llama, ResumesOnAnotherMeshWithEveryBitOfItsState) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const std::string path = TempPath(ToString(dtype));
    OnceOnRanks(4, [&](World& world) {
      TinyLlama before(world, {"fsdp=2,tp=2"}, dtype), after(world, {"tp=4", true}, dtype);
      nn::AdamW first(before.model.Parameters(), kAdamW), second(after.model.Parameters(), kAdamW);
      before.Train(first, 2);
      StateDict saved = before.model.State(), loaded = after.model.State();
      saved.merge(first.State());
      loaded.merge(second.State());
      OrThrow(SaveStateDict(world, path, saved, {.sync = false}));
      OrThrow(LoadStateDictInto(world, path, loaded));
      for (const auto& [name, tensor] : saved)
        EXPECT_EQ(ValuesOf(loaded.at(name)), ValuesOf(tensor)) << name;
      if (dtype != DType::kF32) return;
      EXPECT_TRUE(IsClose(after.Train(second, 3),
                          Fixtures("llama").at("adamw.losses_and_norms").Slice(0, 2, 5), 1e-4));
    });
  }
}

// The collectives of one block's forward and backward pass.
std::string CollectivesOfABlock(World& world, std::string_view input_layout,
                                bool is_sequence_parallel) {
  const Layout layout = L(input_layout);
  llama::Block block(world,
                     {.width = 8, .hidden_width = 12, .attention = {.heads = 4, .key_heads = 2}});
  nn::Parallelize(block, layout.mesh(), llama::BlockPlan({is_sequence_parallel}));
  const DTensor x = OrThrow(DTensor::Full(world, {2, 4, 8}, 1, DType::kF32, layout)).RequireGrad();
  const Trace trace(world);
  Backward(block(x), x);
  std::string collectives;
  for (const Trace::Record& record : trace.records()) {
    absl::StrAppend(&collectives, record.is_backward ? "backward " : "", record.collective, " ",
                    record.tensors, "\n");
  }
  return collectives;
}

TEST(Llama, ATensorParallelBlockMakesTwoAllReducesEachWay) {
  OnceOnRanks(2, [](World& world) {
    EXPECT_EQ(CollectivesOfABlock(world, "tp=2:R", false),
              "all_reduce f32[2x4x8]\n"
              "all_reduce f32[2x4x8]\n"
              "backward all_reduce f32[2x4x8]\n"
              "backward all_reduce f32[2x4x8]\n");
  });
}

TEST(Llama, SequenceParallelHalvesEachOfThem) {
  OnceOnRanks(2, [](World& world) {
    const std::string forward = "all_gather f32[2x4x8]\nreduce_scatter f32[2x4x8]\n";
    const std::string backward =
        "backward all_gather f32[2x4x8]\nbackward reduce_scatter f32[2x4x8]\n";
    EXPECT_EQ(CollectivesOfABlock(world, "tp=2:S(1)", true),
              forward + forward + backward + backward + "backward all_reduce f32[8] and 1 more\n");
  });
}

}  // namespace
}  // namespace dtensor::testing
