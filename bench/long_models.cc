// Experts, long sequences, pipelines and activation checkpointing. torch_long_models.py has the
// peers.

#include "absl/strings/str_cat.h"
#include "dtensor/bench/model_work.h"
#include "dtensor/bench/suites.h"
#include "dtensor/examples/causal_lm.h"

namespace dtensor::bench {
namespace {

constexpr int64_t kLongHeads = 4, kLongHeadDim = 64, kLongTokens = 8192;
// The arena then grows only as far as is in use.
const WorldOptions kMeasuringMemory{.idle_pool_bytes = 0, .compute_threads = 1};

DeviceMesh LineOf(const std::string& axis, const World& world) {
  return OrThrow(DeviceMesh::Create({{axis, world.size()}}));
}

DTensor NoiseOn(World& world, const Layout& layout, DimsView shape, int64_t seed) {
  return OrThrow(DTensor::FromWhole(world, Noise(shape, seed, 1), layout));
}

// Collective. How far the busiest rank's arena has grown since it had `before` bytes.
void ReportMemory(World& world, const std::string& work, const std::string& name,
                  int64_t before = 0) {
  const Tensor own = Tensor::Full({}, world.stats().arena_high_water_bytes - before, DType::kI64);
  const int64_t bytes =
      OrThrow(AllReduce(world, world.ranks(), own, Reduction::kMax)).At({}).ToInteger();
  if (world.rank() != 0) return;
  std::printf("{\"work\": \"%s\", \"case\": \"%s\", \"bytes\": %ld}\n", work.c_str(), name.c_str(),
              bytes);
  std::fflush(stdout);
}

void MeasureExpertStep(World& world, int64_t hidden_width) {
  const DeviceMesh mesh = LineOf("ep", world);
  nn::MixtureOfExperts layer(world, 512, hidden_width, {.experts = 8, .top_k = 2});
  nn::Parallelize(layer, mesh, {{"", nn::ExpertParallel()}});
  FillWithNoise(layer);
  nn::AdamW optimizer(layer.Parameters());
  const DTensor x = NoiseOn(world, nn::BatchLayout(mesh), {512, 512}, 1).RequireGrad();
  Measurement what{"experts", absl::StrCat("width ", hidden_width), "dtensor"};
  double loss = 0;
  const auto step = [&] {
    optimizer.ZeroGrad();
    const DTensor y = layer(x), mean_square = Mean(y * y);
    Backward(mean_square);
    optimizer.Step();
    loss = Item(mean_square);
  };
  const auto keep_digest = [&](int repeat) {
    if (repeat == 0) what.check = loss * Item(Norm(*x.grad()));
  };
  const auto times =
      TimeRepeats(15, [&](int) { x.SetGrad(std::nullopt); }, BarrierOf(world), step, keep_digest);
  ReportSlowest(world, what, times);

  // The limit: each of this rank's experts on an even share of the rows, and the optimiser's step.
  nn::Sequential own(world);
  std::vector<DTensor> rows;
  for (int expert = 0; expert < 4; ++expert) {
    own.Add<nn::Mlp>(std::to_string(expert), 512, hidden_width);
    rows.push_back(DTensor::Local(world, Noise({128, 512}, expert, 1)).RequireGrad());
  }
  const auto dense_step = [&] {
    for (int expert = 0; expert < 4; ++expert)
      Backward(own.FindModule(std::to_string(expert))(rows[expert]), rows[expert].Detach());
    optimizer.Step();
  };
  const auto clear = [&](int) {
    own.ZeroGrad();
    for (const DTensor& each : rows) each.SetGrad(std::nullopt);
  };
  ReportSlowest(world, {"experts", what.name, "no routing"},
                TimeRepeats(15, clear, BarrierOf(world), dense_step, [](int) {}));
}

struct LongAttention {
  LongAttention(World& world, const Layout& layout, int64_t tokens) {
    for (int seed = 1; seed <= 4; ++seed)
      x.push_back(
          NoiseOn(world, layout, {1, kLongHeads, tokens, kLongHeadDim}, seed).RequireGrad());
  }
  void Run() const { Backward(Attention(x[0], x[1], x[2]), x[3].Detach()); }

  std::vector<DTensor> x;
};

Layout CutBy(const World& world, const Shard& shard) {
  return OrThrow(Layout::Create(LineOf("x", world), {shard}));
}

void MeasureAttentionOn(int ranks, const Shard& shard, const std::string& contender) {
  const auto body = [&](World& world) {
    const LongAttention attention(world, CutBy(world, shard), kLongTokens);
    Measurement what{"attention", "8,192 tokens", contender};
    const auto clear = [&](int) {
      for (const DTensor& x : attention.x) x.SetGrad(std::nullopt);
    };
    const auto keep_digest = [&](int) {
      what.check = 0;
      for (int i = 0; i < 3; ++i) *what.check += Item(Norm(*attention.x[i].grad()));
    };
    const auto times =
        TimeRepeats(3, clear, BarrierOf(world), [&] { attention.Run(); }, keep_digest, 1);
    ReportSlowest(world, what, times);
  };
  OnRanks(ranks, body, {.compute_threads = 1});
}

void MeasureStages(World& world, const DeviceMesh& mesh, int layers, const std::string& contender,
                   double factor) {
  constexpr int kMicrobatches = 8;
  nn::Sequential model(world);
  for (int i = 0; i < layers; ++i) {
    model.Add<llama::Block>(
        std::to_string(i),
        llama::Config{.width = 512, .hidden_width = 1408, .attention = {.heads = 8}});
  }
  nn::Parallelize(model, mesh, {});
  for (int i = 0; i < layers; ++i) FillWithNoise(model.FindModule(std::to_string(i)));
  const auto microbatches = nn::SplitBatch(
      NoiseOn(world, nn::BatchLayout(mesh), {kMicrobatches, 128, 512}, 1), kMicrobatches);
  Measurement what{"pipeline", "2 stages, 8 microbatches", contender};
  const auto step = [&] {
    const double loss =
        Item(nn::ForwardBackward(model, microbatches, [](const nn::Values& y, const nn::Values&) {
          return Mean(y[0] * y[0]);
        }));
    if (factor == 1) what.check = loss;
  };
  std::vector<double> times =
      TimeRepeats(5, [&](int) { model.ZeroGrad(); }, BarrierOf(world), step, [](int) {}, 1);
  for (double& time : times) time *= factor;
  ReportSlowest(world, what, times);
}

// SmolLM2 on 2 ranks of `axis`, with a row of 2,048 tokens for each rank.
class LongStep {
 public:
  LongStep(World& world, const std::string& folder, bool is_checkpointed,
           const std::string& axis = "fsdp")
      : model_(world, causal_lm::Config(folder)),
        tokens_(OrThrow(DTensor::FromWhole(world, Tensor::Iota({2, 2048}, DType::kI64),
                                           nn::BatchLayout(LineOf(axis, world))))) {
    if (is_checkpointed) model_.CheckpointActivations("model.layers.*");
    nn::Parallelize(model_, tokens_.layout().mesh(), {});
    model_.LoadFolder(folder);
  }

  DTensor Loss() { return CrossEntropy(model_(tokens_), tokens_ + 1); }
  double GradientNorm() { return nn::ClipGradientNorm(model_.Parameters(), INFINITY); }
  void ZeroGrad() { model_.ZeroGrad(); }

 private:
  causal_lm::Model model_;
  const DTensor tokens_;
};

}  // namespace

void MeasureExperts() {
  OnRanks(2, [](World& world) {
    for (const int64_t hidden_width : {192, 1408}) MeasureExpertStep(world, hidden_width);
  });
}

void MeasureAttention() {
  MeasureAttentionOn(2, Shard{1}, "dtensor");
  MeasureAttentionOn(1, Shard{1}, "dtensor, one rank");
  MeasureAttentionOn(2, Shard{2, SplitRule::kZigzag}, "dtensor, cp=2");
}

void MeasurePipeline() {
  OnRanks(2, [](World& world) {
    // Both ranks run a stage's work with nothing to wait for. A schedule adds one microbatch's
    // time.
    MeasureStages(world, OrThrow(DeviceMesh::Create({{"pp", 1}}, {world.rank()})), 2,
                  "the ideal schedule", 9.0 / 8);
    MeasureStages(world, LineOf("pp", world), 4, "dtensor", 1);
  });
}

void MeasureCheckpointing(const std::string& folder) {
  for (const bool is_checkpointed : {false, true}) {
    OnRanks(2, [&](World& world) {
      LongStep step(world, folder, is_checkpointed);
      Measurement what{"checkpointing", "SmolLM2",
                       is_checkpointed ? "dtensor" : "dtensor, without"};
      const auto run = [&] {
        const DTensor loss = step.Loss();
        Backward(loss);
      };
      const auto times = TimeRepeats(
          1, [&](int) { step.ZeroGrad(); }, BarrierOf(world), run,
          [&](int) { what.check = step.GradientNorm(); }, 1);
      ReportSlowest(world, what, times);
    });
  }
}

void MeasureActivationMemory(const std::string& folder) {
  const auto attention = [](int ranks, int64_t tokens, const std::string& name) {
    const auto body = [&](World& world) {
      LongAttention(world, CutBy(world, {2, SplitRule::kZigzag}), tokens).Run();
      ReportMemory(world, "attention, with its inputs and gradients", name);
    };
    OnRanks(ranks, body, kMeasuringMemory);
  };
  attention(1, kLongTokens, "8,192 tokens");
  attention(1, kLongTokens / 2, "4,096 tokens");
  attention(2, kLongTokens, "8,192 tokens, cp=2");
  for (const bool is_checkpointed : {false, true}) {
    const std::string name = is_checkpointed ? "checkpointed" : "plain";
    // No weight is gathered under dp, so only activations grow.
    const auto forward = [&](World& world) {
      LongStep step(world, folder, is_checkpointed, "dp");
      const int64_t before = world.stats().arena_high_water_bytes;
      const DTensor loss = step.Loss();
      ReportMemory(world, "SmolLM2's activations", name, before);
    };
    const auto whole = [&](World& world) {
      LongStep step(world, folder, is_checkpointed);
      const int64_t before = world.stats().arena_high_water_bytes;
      Backward(step.Loss());
      ReportMemory(world, "its step under fsdp, with gathered weights and gradients", name, before);
    };
    OnRanks(2, forward, kMeasuringMemory);
    OnRanks(2, whole, kMeasuringMemory);
  }
}

}  // namespace dtensor::bench
