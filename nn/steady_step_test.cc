// What a training step asks of a GPU once it has run a few times, as the fakes count it.

#include <cuda_runtime_api.h>

#include <cmath>

#include "dtensor/examples/llama.h"
#include "dtensor/testing/gpu/fakes.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

constexpr int64_t kLength = 32;

struct Setting {
  const char* mesh;
  DType dtype = DType::kBF16;
  llama::Parallelism parallelism = {};
};

gpu::Counts CountsOf(const World& world, const std::function<void()>& work) {
  const gpu::Counts before = gpu::CountsOf(world.device().index);
  work();
  gpu::RunAllThatCan(world.device().index);
  return gpu::CountsOf(world.device().index) - before;
}

void ExpectSteadyStep(World& world, const Setting& run) {
  const DeviceMesh mesh = OrThrow(DeviceMesh::Parse(run.mesh));
  llama::Model model(world, {.vocabulary = 64,
                             .width = 64,
                             .hidden_width = 64,
                             .layers = 1,
                             .attention = {.heads = 4, .key_heads = 2}});
  model.SetDType(run.dtype);
  if (run.parallelism.is_float8) {
    nn::ConvertToFloat8(
        model, {.gather_weight_as_float8 = true},
        [](const std::string& name, const nn::Linear&) { return name != "lm_head"; });
  }
  nn::Parallelize(model, mesh, llama::ModelPlan(run.parallelism));
  nn::AdamW optimizer(model.Parameters());
  std::vector<int32_t> tokens(2 * (kLength + 1));
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(i * i % 64);
  std::optional<DTensor> loss;
  const auto step = [&] {
    loss.reset();
    const DTensor batch = OrThrow(DTensor::FromWhole(
        world, Tensor::FromVector({2, kLength + 1}, tokens), nn::BatchLayout(mesh)));
    optimizer.ZeroGrad();
    loss = CrossEntropy(model(Slice(batch, 1, 0, kLength)), Slice(batch, 1, 1, kLength + 1));
    Backward(*loss);
    nn::ClipGradientNorm(model.Parameters(), 1);
    optimizer.Step();
  };
  for (int i = 0; i < 2; ++i) step(), Item(*loss);
  const double before = Item(*loss);
  double after = 0;
  const gpu::Counts counts = CountsOf(world, [&] { step(), after = Item(*loss); });
  EXPECT_LT(after, before);
  EXPECT_EQ(counts.host_waits, 1);
  EXPECT_EQ(counts.pageable_copies, 0);
  EXPECT_EQ(counts.pool_growths, 0);
  EXPECT_EQ(counts.pinned_allocations, 0);
  EXPECT_EQ(counts.threads_started, 0);
  EXPECT_EQ(counts.matmul_searches, 0);
  EXPECT_LT(counts.scalar_elements, counts.vector_elements / 20);
}

TEST(SteadyStep, WaitsOnlyToReadTheLossAndAllocatesNothingNew) {
  const std::pair<int, Setting> runs[] = {
      {1, {"tp=1", DType::kF32}},
      {2, {"dp=2,tp=1", DType::kF16}},
      {4, {"fsdp=2,tp=2", DType::kBF16, {.is_sequence_parallel = true}}},
      {2, {"tp=2", DType::kBF16, {.is_float8 = true}}}};
  for (const auto& [ranks, run] : runs) {
    OnRanks(ranks, [&](World& world) {
      SCOPED_TRACE(run.mesh);
      ExpectSteadyStep(world, run);
    });
  }
}

TEST(SteadyStep, ClipsAndUpdatesAnyNumberOfParametersInAFewLaunches) {
  OnRanks(1, [](World& world) {
    llama::Model model(world, {.vocabulary = 21,
                               .width = 20,
                               .hidden_width = 63,
                               .layers = 6,
                               .attention = {.heads = 2}});
    model.SetDType(DType::kBF16);
    Backward(Sum(model(DTensor::Local(world, Tensor::Iota({1, 2}, DType::kI32)))));
    nn::AdamW adam(model.Parameters());
    nn::Sgd sgd(model.Parameters(), {.momentum = 0.9});
    // Each has one launch for vectors, and one for the elements that are left.
    for (nn::Optimizer* optimizer : std::initializer_list<nn::Optimizer*>{&adam, &sgd}) {
      optimizer->Step();
      EXPECT_EQ(CountsOf(world, [&] { optimizer->Step(); }).kernels_launched, 2);
    }
    EXPECT_LE(
        CountsOf(world, [&] { nn::ClipGradientNorm(model.Parameters(), 1); }).kernels_launched, 10);
  });
}

TEST(SteadyStep, RotaryTablesServeEveryStream) {
  OnRanks(1, [](World& world) {
    cudaStream_t streams[2] = {};
    for (cudaStream_t& stream : streams)
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
    const auto turned = [&] {
      return Rotary(DTensor::Local(world, Tensor::Full({2, 2}, 1, DType::kF32, world.allocator())))
          .local();
    };
    {
      // Nothing waits for this stream, so the fakes leave its work undone.
      const StreamScope first(world.device(), streams[0]);
      turned();
    }
    const StreamScope second(world.device(), streams[1]);
    EXPECT_FLOAT_EQ(turned().At({1, 1}).ToDouble(), std::cos(1.0f) + std::sin(1.0f));
  });
}

TEST(SteadyStep, CastsStayOnTheGpu) {
  OnRanks(1, [](World& world) {
    const Tensor x = Tensor::Zeros({64}, DType::kF64, world.allocator());
    const gpu::Counts counts =
        CountsOf(world, [&] { x.To(DType::kF32).To(DType::kBF16).To(DType::kI32); });
    EXPECT_EQ(counts.kernels_launched, 3);
    EXPECT_EQ(counts.copies + counts.host_waits, 0);
  });
}

}  // namespace
}  // namespace dtensor::testing
