// Runs each C++ snippet of the manual, with the names that it takes for granted.

#include <cmath>
#include <filesystem>
#include <random>
#include <thread>

#include "docs/snippets.inc"
#include "dtensor/examples/causal_lm.h"
#include "dtensor/examples/llama.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

DeviceMesh MeshOf(std::string_view text) { return OrThrow(DeviceMesh::Parse(text)); }

DTensor Ones(World& world, DimsView shape, std::string_view layout, DType dtype = DType::kF32) {
  return OrThrow(DTensor::Full(world, shape, 1, dtype, L(layout)));
}

const std::filesystem::path kRoot = std::filesystem::current_path();

class Manual : public ::testing::Test {
  void SetUp() override { std::filesystem::current_path(TempPath("")); }
};

TEST_F(Manual, Ranks) {
  OnceOnRanks(8, [](World& world) {
    const Tensor gradient = Tensor::Full({2}, 1, DType::kF32);
    SNIPPET_API_2
    EXPECT_EQ(sum.ToVector<float>(), (Floats{4, 4}));
    SNIPPET_API_3
    EXPECT_EQ(total.ToVector<float>(), (Floats{4, 4}));
  });
  SNIPPET_API_1
  EXPECT_OK(status);
  SNIPPET_CLUSTERS_1
  EXPECT_EQ(world->size(), 1);
}

TEST_F(Manual, Store) {
  const auto join = [](int rank, int size) {
    SNIPPET_CLUSTERS_2
    EXPECT_EQ(world->rank(), rank);
  };
  const std::jthread second(join, 1, 2);
  join(0, 2);
}

TEST_F(Manual, Sync) {
  const std::string name = std::to_string(std::random_device()());
  OnceOnRanks(2, [&](World& world) {
    const StateDict trained = {{"w", Ones(world, {2, 2}, "x=2:S(0)")}};
    const StateDict served = {
        {"w", OrThrow(DTensor::Zeros(world, {2, 2}, DType::kF32, L("x=2:S(1)")))}};
    SNIPPET_SYNC_1
    EXPECT_EQ(step, 7);
    EXPECT_EQ(served.at("w").local().ToVector<float>(), (Floats{1, 1}));
  });
}

TEST_F(Manual, Planning) {
  std::filesystem::create_directory("llama-hf");
  OrThrow(WriteSafetensors("llama-hf/model.safetensors",
                           {{"model.norm.weight", Tensor::Iota({8}, DType::kF32)}}));
  SNIPPET_API_4
  // Ranks 0 and 1 each lack three quarters.
  EXPECT_EQ(report.summary.bytes_received, 2 * 6 * 4);
  SNIPPET_API_5
  ASSERT_EQ(parts.size(), 2);
  EXPECT_EQ(parts[0].from, (Box{{3, 0}, {1, 8}}));
  EXPECT_EQ(parts[1].from, (Box{{0, 0}, {1, 8}}));
  EXPECT_EQ(parts[1].source, 1);
  SNIPPET_PLANS_1
  EXPECT_EQ(share.rounds.at(0).receives.at(0).bytes, 4 * 4 * 4);
}

// It needs mpirun, under which mpi_test.cc makes the same call.
template <typename Communicator>
[[maybe_unused]] void Adopt(Communicator communicator){SNIPPET_CLUSTERS_3}

TEST_F(Manual, Concepts) {
  OnceOnRanks(4, [](World& world) {
    SNIPPET_CONCEPTS_1
    EXPECT_EQ(x.local().shape(), (Shape{4, 3}));
    EXPECT_EQ(ValuesOf(sums), (Floats{15, 51, 87, 123, 159, 195, 231, 267}));
    EXPECT_EQ(sums.layout(), L("dp=2,tp=2:S(0),P"));
  });
}

TEST_F(Manual, Checkpoints) {
  std::filesystem::create_directory("llama-hf");
  OrThrow(WriteSafetensors("llama-hf/model.safetensors",
                           {{"model.norm.weight", Tensor::Iota({8}, DType::kF32)}}));
  WriteTempFile("llama-hf/config.json", R"({"model_type": "llama", "hidden_size": 8})");
  OnceOnRanks(4, [](World& world) {
    const DTensor weight = Ones(world, {8, 2}, "tp=4:S(0)"), bias = Ones(world, {2}, "tp=4:R");
    SNIPPET_CHECKPOINTS_1
    EXPECT_EQ(model.size(), 1);
  });
}

void MyDots(const Tensor& out, const Tensor&, const Tensor& weights) { out.Fill(weights.size(0)); }
void MyOuter(const Tensor& out, const Tensor&, const Tensor&) { out.Fill(1); }
void MyColumnDots(const Tensor& out, const Tensor& rows, const Tensor&) { out.Fill(rows.size(0)); }
SNIPPET_OPERATORS_3

TEST_F(Manual, Operators) {
  OnceOnRanks(4, [](World& world) {
    const Tensor batch = Tensor::Full({4, 32}, 1, DType::kF32);
    SNIPPET_OPERATORS_1
    EXPECT_EQ(w.grad()->layout(), w.layout());

    const auto model = [&](const DTensor& input) { return Linear(input, w); };
    const DTensor gradient = Ones(world, {4, 64}, "dp=2,tp=2:S(0),S(1)");
    {
      SNIPPET_OPERATORS_2
      EXPECT_FALSE(trace.records().empty());
    }
    // The functions above are right for ones.
    const DTensor weights = Ones(world, {6}, "dp=2,tp=2:R,S(0)").RequireGrad();
    const DTensor dots = RowDots(Ones(world, {2, 6}, "dp=2,tp=2:S(0),S(1)"), weights);
    Backward(Sum(dots));
    EXPECT_EQ(ValuesOf(dots), Floats(2, 6));
    EXPECT_EQ(ValuesOf(*weights.grad()), Floats(6, 2));
  });
}

TEST_F(Manual, LargeModels) {
  OnceOnRanks(8, [](World& world) {
    const std::string folder = kRoot / "testing/golden/causal_lms/qwen3_moe";
    const DeviceMesh mesh = MeshOf("pp=2,ep=2,tp=2");
    const DTensor tokens = Ones(world, {8, 3}, "pp=2,ep=2,tp=2:R,S(0),R", DType::kI64);
    const nn::Values batch({tokens}, {{"targets", tokens}});
    const int64_t targets = 24;
    SNIPPET_LARGE_MODELS_1
    EXPECT_GT(Item(loss), 0);
  });
  OnceOnRanks(4, [](World& world) {
    const DeviceMesh mesh = MeshOf("ep=2,tp=2");
    const DTensor x = Ones(world, {2, 3, 64}, "ep=2,tp=2:S(0),R");
    SNIPPET_LARGE_MODELS_2
    EXPECT_EQ(layer.experts().down().grad()->local().shape(), (Shape{4, 64, 64}));
  });
}

TEST_F(Manual, Training) {
  OnceOnRanks(4, [](World& world) {
    const DTensor x = Ones(world, {2, 512}, "fsdp=2,tp=2:S(0),R");
    SNIPPET_README_1
    EXPECT_TRUE(mlp.FindParameter("up_proj.weight").grad());

    const DTensor tokens = Ones(world, {2, 4}, "fsdp=2,tp=2:S(0),R", DType::kI64),
                  &targets = tokens;
    SNIPPET_TRAINING_1
    EXPECT_LT(Item(CrossEntropy(model(tokens), targets)), std::log(256));
  });
  OnceOnRanks(4, [](World& world) {
    const DeviceMesh mesh = MeshOf("tp=2,cp=2");
    nn::Linear model(world, 2, 2);
    nn::Parameter &cut_weight = model.weight(), &norm_weight = *model.bias();
    const auto loss_of = [&](nn::Module& module) {
      return Sum(module(LocalOf(world, {2}, {1, 1})));
    };
    SNIPPET_TRAINING_2
    // Each rank's are ones. Summed over cp they are 2, and 10 of them count in the norm.
    EXPECT_NEAR(ValuesOf(*norm_weight.grad())[0], 1 / std::sqrt(10), 1e-6);
    EXPECT_EQ(ValuesOf(*cut_weight.grad())[0], ValuesOf(*norm_weight.grad())[0]);
  });
}

TEST_F(Manual, Float8) {
  OnceOnRanks(2, [](World& world) {
    const DeviceMesh mesh = MeshOf("tp=2");
    SNIPPET_FLOAT8_1
    EXPECT_EQ(mlp(Ones(world, {1, 2, 512}, "tp=2:S(1)", DType::kBF16)).layout(), L("tp=2:S(1)"));

    const MeshGroup group(world, mesh, {"tp"});
    const DTensor x = LocalOf(world, {1, 2}, {1, 7}), &partial = x;
    SNIPPET_FLOAT8_2
    EXPECT_EQ(ValuesOf(FromFloat8(gathered)), (Floats{1, 7, 1, 7}));
    EXPECT_EQ(Item(y), world.rank() == 0 ? 2 : 14);
  });
}

}  // namespace
}  // namespace dtensor::testing
