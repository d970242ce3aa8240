#include <sstream>

#include "absl/strings/str_cat.h"
#include "dtensor/examples/llama.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

using nn::Float8Config;

// The fixtures keep every cast 2^-17 clear of a rounding boundary, so all runs multiply the same
// float8 values. What is left is the rounding of f32 sums of up to 22 terms, each 2^-24 of a
// partial sum. Sums that short never go to a GPU's float8 tensor cores.
constexpr double kF32Tolerance = 0x1p-17;
// The input's gradient adds eight parts on four ranks, each rounded to 2^-9, and is rounded again.
constexpr double kBF16Tolerance = 0x1p-6;

Tensor Given(const std::string& name) { return Fixtures("float8").at(name); }
DeviceMesh ParseMesh(std::string_view text) { return OrThrow(DeviceMesh::Parse(text)); }

template <typename Colwise, typename Rowwise, typename Prepare>
nn::ParallelPlan MlpPlan(bool prepares, bool is_local) {
  const Colwise colwise{.input = prepares ? Placement(Replicate{}) : Shard{1},
                        .use_local_output = is_local};
  nn::ParallelPlan plan = {
      {"gate_proj", colwise}, {"up_proj", colwise}, {"down_proj", Rowwise{.output = Shard{1}}}};
  if (prepares)
    plan.emplace_back(
        "", Prepare{.positional = {{Shard{1}, Replicate{}}}, .use_local_output = is_local});
  return plan;
}
constexpr auto kFloat8Plan =
    MlpPlan<nn::Float8ColwiseParallel, nn::Float8RowwiseParallel, nn::Float8PrepareInput>;
constexpr auto kPlainPlan = MlpPlan<nn::ColwiseParallel, nn::RowwiseParallel, nn::PrepareInput>;

// The gated MLP of the fixtures, forward and backward, with its positions cut over the last axis.
struct MlpRun {
  MlpRun(World& world, std::string_view layout_text, const nn::ParallelPlan& plan,
         const Float8Config& config, DType dtype = DType::kF32, bool is_local = false) {
    const Layout layout = L(layout_text);
    nn::Mlp mlp(world, 12, 22, {.activation = Silu});
    EXPECT_EQ(nn::ConvertToFloat8(mlp, config), 3);
    nn::Parallelize(mlp, layout.mesh(), plan);
    mlp.Load(FixturePath("float8"));
    mlp.SetDType(dtype);
    const auto spread = [&](const char* name) {
      return OrThrow(DTensor::FromWhole(world, Given(name).To(dtype), layout));
    };
    const DTensor x = spread("x").RequireGrad();
    const Trace trace(world);
    const DTensor y = mlp(is_local ? ToLocal(x) : x);
    Backward(y, spread("y_gradient"));
    for (const Trace::Record& record : trace.records()) {
      absl::StrAppend(&calls, record.is_backward ? "backward " : "", record.collective, " ",
                      record.tensors, "\n");
    }
    results = {{"y", OrThrow(y.FullTensor())}, {"gradient.x", OrThrow(x.grad()->FullTensor())}};
    for (const auto& [name, parameter] : mlp.Parameters())
      results["gradient." + name] = OrThrow(parameter->grad()->FullTensor());
  }

  void ExpectAsTorchao(const std::string& run, double tolerance = kF32Tolerance) const {
    for (const auto& [name, found] : results) {
      const Tensor expected = Given(absl::StrCat(run, ".", name));
      EXPECT_EQ(found.dtype(), expected.dtype());
      EXPECT_TRUE(IsClose(found, expected, tolerance)) << run << " " << name << "\n" << calls;
    }
  }

  std::map<std::string, Tensor> results;
  std::string calls;
};

TEST(Float8Linear, MatchesOneRankAndTorchaoUnderTensorAndSequenceParallel) {
  std::map<std::string, Tensor> alone;
  OnceOnRanks(1, [&](World& world) {
    MlpRun(world, "tp=1:R", {}, {}).ExpectAsTorchao("tensorwise");
    MlpRun(world, "tp=1:R", {}, {}, DType::kBF16).ExpectAsTorchao("bf16", kBF16Tolerance);
    MlpRun(world, "tp=1:R", {}, Float8Config::RowScaled()).ExpectAsTorchao("rowwise");
    for (const auto& [name, found] : MlpRun(world, "tp=1:R", {}, {}).results)
      alone[name] = found.Clone(HeapAllocator());
  });
  OnceOnRanks(4, [&](World& world) {
    for (const char* layout : {"tp=4:S(1)", "dp=2,tp=2:S(0),S(1)", "fsdp=2,tp=2:S(0),S(1)"}) {
      SCOPED_TRACE(layout);
      for (int ways = 0; ways < 8; ++ways) {
        const bool is_local = (ways & 2) != 0;
        const MlpRun run(world, layout, kFloat8Plan((ways & 1) != 0, is_local),
                         {.gather_weight_as_float8 = ways >= 4}, DType::kF32, is_local);
        run.ExpectAsTorchao("tensorwise");
        for (const auto& [name, expected] : alone)
          EXPECT_TRUE(IsClose(run.results.at(name), expected, kF32Tolerance));
      }
      MlpRun(world, layout, kFloat8Plan(true, false), {}, DType::kBF16)
          .ExpectAsTorchao("bf16", kBF16Tolerance);
      MlpRun(world, layout, kPlainPlan(true, false), {}).ExpectAsTorchao("tensorwise");
      MlpRun(world, layout, kPlainPlan(true, false), Float8Config::RowScaled())
          .ExpectAsTorchao("rowwise");
    }
  });
}

std::string CallsWith(const std::string& calls, std::string_view word) {
  std::string found;
  std::istringstream lines(calls);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(word) != std::string::npos) absl::StrAppend(&found, line, "\n");
  }
  return found;
}

TEST(Float8Linear, GathersInFloat8AndSumsInHighPrecision) {
  OnceOnRanks(2, [](World& world) {
    EXPECT_EQ(
        CallsWith(MlpRun(world, "tp=2:S(1)", kFloat8Plan(true, false), {}, DType::kBF16).calls,
                  "2x5x12"),
        "all_gather e4m3[2x5x12]\n"
        "reduce_scatter bf16[2x5x12]\n"
        "backward all_gather e5m2[2x5x12]\n"
        "backward reduce_scatter bf16[2x5x12]\n");
    const std::string calls =
        MlpRun(world, "fsdp=2:S(0)", {}, {.gather_weight_as_float8 = true}).calls;
    EXPECT_EQ(CallsWith(calls, "f32[3]"), "all_reduce f32[3]\n");
    EXPECT_EQ(CallsWith(calls, "all_gather"),
              "all_gather e4m3[22x12]\nall_gather e4m3[22x12]\nall_gather e4m3[12x22]\n"
              "backward all_gather e4m3[12x22] and 2 more\n");
    // The other amaxes are of the three inputs and the three gradients.
    EXPECT_EQ(std::ranges::count(CallsWith(calls, "all_reduce"), '\n'), 7);
  });
}

TEST(Float8Linear, GathersOnceForQueriesKeysAndValuesWithHalfTheBytes) {
  OnceOnRanks(2, [](World& world) {
    std::vector<int64_t> bytes;
    for (const bool is_float8 : {false, true}) {
      llama::Block block(
          world, {.width = 8, .hidden_width = 12, .attention = {.heads = 4, .key_heads = 2}});
      block.SetDType(DType::kBF16);
      if (is_float8) nn::ConvertToFloat8(block);
      nn::Parallelize(block, ParseMesh("tp=2"), llama::BlockPlan({true, is_float8}));
      const Trace trace(world);
      block(OrThrow(DTensor::Full(world, {2, 4, 8}, 1, DType::kBF16, L("tp=2:S(1)"))));
      for (const Trace::Record& record : trace.records()) {
        if (record.collective == "all_gather" && record.module.starts_with("self_attn"))
          bytes.push_back(record.bytes_received);
      }
    }
    EXPECT_EQ(bytes, (std::vector<int64_t>{64, 32}));
  });
}

// With small integers and scales that are powers of two, float8 is exact.
TEST(Float8Linear, IsLinearWhereNothingRounds) {
  OnceOnRanks(2, [](World& world) {
    const auto integers = [&](const Shape& shape, int step) {
      Floats values(NumElements(shape));
      for (int i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(i * step % 7 - 3);
      return LocalOf(world, shape, values);
    };
    const nn::Float8MatMulConfig off{.enabled = false}, by_row{.scaling = Float8Scaling::kRow},
        wide{.first_dtype = DType::kE5M2, .second_dtype = DType::kE5M2};
    for (const Shape& shape :
         {Shape{5}, Shape{0, 5}, Shape{16, 16}, Shape{2, 3, 17}, Shape{40, 33}}) {
      for (const WeightOrder order : {WeightOrder::kOutIn, WeightOrder::kInOut}) {
        for (const Float8Config& config :
             {Float8Config{.power_of_two_scales = true}, Float8Config::RowScaled(),
              Float8Config{off, by_row, wide, true}, Float8Config{wide, off, off, true}}) {
          const nn::LinearOptions options{.bias = shape.back() != 16, .order = order};
          nn::Linear plain(world, shape.back(), 16, options);
          for (const auto& [name, tensor] : plain.State())
            tensor.local().CopyFrom(integers(tensor.shape(), 3).local());
          nn::Float8Linear float8(plain, config);
          std::vector<Floats> results[2];
          for (const int i : {0, 1}) {
            plain.ZeroGrad();
            const DTensor x = integers(shape, 2).RequireGrad(), y = i == 0 ? plain(x) : float8(x);
            Backward(y, integers(y.shape(), 5));
            results[i] = {ValuesOf(y), ValuesOf(*x.grad())};
            for (const auto& [name, parameter] : plain.Parameters())
              results[i].push_back(ValuesOf(*parameter->grad()));
          }
          EXPECT_EQ(results[1], results[0]) << ShapeToString(shape);
        }
      }
    }
  });
}

TEST(Float8Linear, UsesNoScaleOfAWeightThatHasChanged) {
  OnceOnRanks(1, [](World& world) {
    nn::Float8Linear layer(world, 1, 1, {.bias = false});
    nn::PrecomputeFloat8Scales(layer);
    layer.weight().value().local().Fill(7);
    EXPECT_TRUE(ThrowsWith([&] { layer(LocalOf(world, {1}, {7})); }, "the weight has changed"));
    EXPECT_EQ(Item(layer(LocalOf(world, {1}, {7}))), 49);
  });
}

// Gives its inputs back, and has two layers.
class Holder : public nn::Module {
 public:
  explicit Holder(World& world) : Module(world) {
    Add<nn::Linear>("a", 2, 2);
    Add<nn::Linear>("inner.b", 2, 2);
  }
  void Convert(const std::string& only, const Float8Config& config) {
    EXPECT_EQ(nn::ConvertToFloat8(
                  *this, config,
                  [&](const std::string& name, const nn::Linear&) { return name == only; }),
              1);
  }

 private:
  nn::Values Forward(const nn::Values& inputs) override { return inputs; }
};

TEST(Float8Styles, PrepareEachInputAsItsEntrySays) {
  OnceOnRanks(2, [](World& world) {
    Holder holder(world);
    holder.Convert("a", {});
    holder.Convert("inner.b", Float8Config::RowScaled());
    const nn::Preparation gather{Shard{0}, Replicate{}};
    nn::Parallelize(holder, ParseMesh("tp=2"),
                    {{"", nn::Float8PrepareInput{.positional = {gather, {}, {.given = Shard{0}}},
                                                 .named = {{"cast", gather}},
                                                 .config_from = "a"}}});
    const DTensor x = Spread(world, "tp=2:S(0)", {2}, {1, -7}),
                  cast = ToFloat8(x, Spread(world, "tp=2:R", {}, {2}));
    const nn::Values out =
        holder.Call({{ToLocal(x), x, ToLocal(x)}, {{"cast", cast}, {"other", x}}});
    EXPECT_EQ(out[0].local().ToVector<float>(), (Floats{64, -448}));
    EXPECT_EQ(out[2].local().ToVector<float>(), Floats{world.rank() == 0 ? 64.0f : -448.0f});
    EXPECT_EQ(out["cast"].local().ToVector<float>(), (Floats{2, -14}));
    EXPECT_TRUE(out[1].local().bytes() == x.local().bytes() &&
                out["other"].local().bytes() == x.local().bytes());
    // The scales that the call found, and didn't use, are gone.
    holder.FindParameter("a.weight").value().local().Fill(7);
    holder.FindParameter("a.bias").value().local().Fill(0);
    EXPECT_EQ(ValuesOf(holder.FindModule("a")(Spread(world, "tp=2:R", {2}, {1, -7}))),
              (Floats{-42, -42}));
  });
}

TEST(Float8Styles, RefuseWhatCannotMoveAsFloat8) {
  OnceOnRanks(1, [](World& world) {
    Holder holder(world);
    const auto refuses = [&](const char* pattern, const nn::Style& style, std::string_view words) {
      return ThrowsWith([&] { nn::Parallelize(holder, ParseMesh("tp=1"), {{pattern, style}}); },
                        words);
    };
    EXPECT_TRUE(refuses("a", nn::Float8ColwiseParallel(), "and this is a Linear"));
    EXPECT_TRUE(refuses("", nn::Float8RowwiseParallel(), "and this is a Holder"));
    EXPECT_TRUE(refuses("", nn::Float8PrepareInput(), "finds no Float8Linear"));
    EXPECT_TRUE(refuses("", nn::Float8PrepareInput{.config_from = "a"}, "this is a Linear"));
    EXPECT_TRUE(refuses("", nn::Float8PrepareInput{.config_from = "c"}, "no module named"));
    holder.Convert("a", Float8Config::RowScaled());
    EXPECT_TRUE(refuses("a", nn::Float8ColwiseParallel(), "can't move the input as float8"));
    EXPECT_TRUE(refuses("", nn::Float8PrepareInput(), "can't move the input as float8"));
    holder.Convert("inner.b", {.input_gradient = {.scaling = Float8Scaling::kRow}});
    EXPECT_TRUE(
        refuses("inner.b", nn::Float8RowwiseParallel(), "can't move the gradient as float8"));
    EXPECT_TRUE(refuses("", nn::Float8PrepareInput(), "have different configs"));
    EXPECT_TRUE(refuses("", nn::Float8PrepareInput{.dtype = DType::kE5M2, .config_from = "inner.b"},
                        "only to e4m3, not e5m2"));
    EXPECT_TRUE(ThrowsWith(
        [&] {
          nn::ConvertToFloat8(holder, {.output = {.scaling = Float8Scaling::kRow},
                                       .gather_weight_as_float8 = true});
        },
        "needs one scale"));
  });
}

}  // namespace
}  // namespace dtensor::testing
