// Every operator against PyTorch's values and gradients, alone and in every layout.

#include <cmath>
#include <cstdlib>
#include <set>

#include "absl/strings/str_cat.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

using Tensors = std::vector<DTensor>;
using CaseFunction = Tensors (*)(const Tensors& x);
using Loss = CrossEntropyOptions::Result;

Tensors BothOf(const Sorted& sorted) { return {sorted.values, sorted.indices}; }

#define CASE(name, ...) {#name, [](const Tensors& x) { return Tensors{__VA_ARGS__}; }}

// As in testing/golden/make_model_fixtures.py.
const std::map<std::string, CaseFunction> kCases = {
    CASE(neg, -x[0]),
    CASE(abs, Abs(x[0])),
    CASE(exp, Exp(x[0])),
    CASE(sin, Sin(x[0])),
    CASE(cos, Cos(x[0])),
    CASE(tanh, Tanh(x[0])),
    CASE(sigmoid, Sigmoid(x[0])),
    CASE(clone, Clone(x[0])),
    CASE(log, Log(x[0])),
    CASE(sqrt, Sqrt(x[0])),
    CASE(rsqrt, Rsqrt(x[0])),
    CASE(gelu, Gelu(x[0])),
    CASE(silu, Silu(x[0])),
    CASE(relu, Relu(x[0])),
    CASE(maximum, Maximum(x[0], x[1])),
    CASE(minimum, Minimum(x[0], x[1])),
    CASE(eq, Equal(x[0], x[1])),
    CASE(ne, NotEqual(x[0], x[1])),
    CASE(lt, Less(x[0], x[1])),
    CASE(le, LessEqual(x[0], x[1])),
    CASE(gt, Greater(x[0], x[1])),
    CASE(ge, GreaterEqual(x[0], x[1])),
    CASE(gelu_tanh, GeluTanh(x[0])),
    CASE(gated_silu, GatedSilu(x[0], x[1])),
    CASE(add, x[0] + x[1]),
    CASE(sub, x[0] - x[1]),
    CASE(mul, x[0] * x[1]),
    CASE(div, x[0] / x[1]),
    CASE(pow, Pow(x[0], x[1])),
    CASE(square, Pow(x[0], 2)),
    CASE(scalars, 2 / (3 - x[0] * 0.5) + 10),
    CASE(scalar_tensor, x[0] * x[1]),
    CASE(reused, x[0] * x[0] + x[0]),
    CASE(integers, Abs(Maximum(x[0] * x[1] - 3, -x[0]))),
    CASE(promotion, x[0] * x[1] + x[0] / 2),
    CASE(where, Where(x[0], x[1], x[2])),
    CASE(where_scalar, Where(x[0], -1.5, x[1])),
    CASE(cast, Cast(Cast(x[0], DType::kBF16), DType::kF32)),
    CASE(cast_to_integers, Cast(x[0], DType::kI32)),
    CASE(matmul, MatMul(x[0], x[1])),
    CASE(matmul_batched, MatMul(x[0], x[1])),
    CASE(matmul_broadcast, MatMul(x[0], x[1])),
    CASE(matmul_vector, MatMul(x[0], x[1])),
    CASE(vector_matmul, MatMul(x[0], x[1])),
    CASE(matmul_empty, MatMul(x[0], x[1])),
    CASE(linear, Linear(x[0], x[1], x[2])),
    CASE(linear_in_out, Linear(x[0], x[1], x[2], WeightOrder::kInOut)),
    CASE(sum, Sum(x[0])),
    CASE(sum_dims, Sum(x[0], {0, 2}, true)),
    CASE(sum_bools, Sum(x[0], 0)),
    CASE(mean, Mean(x[0], 0)),
    CASE(max, Max(x[0], -1)),
    CASE(max_integers, Max(x[0], 0)),
    CASE(min, Min(x[0], {0, 1}, true)),
    CASE(argmax, ArgMax(x[0], 0)),
    CASE(norm, Norm(x[0], 2, 0)),
    CASE(norm_1, Norm(x[0], 1)),
    CASE(norm_3, Norm(x[0], 3, 1, true)),
    CASE(norm_infinity, Norm(x[0], INFINITY, 1)),
    CASE(reshape_apart, Reshape(x[0], {2, 5, -1})),
    CASE(reshape_together, Reshape(x[0], {10, 1, 3})),
    CASE(reshape_across, Reshape(x[0], {4, 9})),
    CASE(transpose, Transpose(x[0], 0, -1)),
    CASE(slice, Slice(x[0], 0, 2, -1)),
    CASE(split, Split(x[0], 1, {4, 0, 3})),
    CASE(concat, Concat({x[0], x[1], x[0]}, 0)),
    CASE(softmax, Softmax(x[0])),
    CASE(softmax_first, Softmax(x[0], 0)),
    CASE(layer_norm, LayerNorm(x[0], x[1], x[2])),
    CASE(layer_norm_bare, LayerNorm(x[0], {}, {}, 0.1)),
    CASE(rms_norm, RmsNorm(x[0], x[1])),
    CASE(embedding, Embedding(x[0], x[1])),
    CASE(cross_entropy, CrossEntropy(x[0], x[1])),
    CASE(cross_entropy_each, CrossEntropy(x[0], x[1], {.result = Loss::kEach})),
    CASE(cross_entropy_sum, CrossEntropy(x[0], x[1], {.ignore_index = 1, .result = Loss::kSum})),
    CASE(rotary, Rotary(x[0])),
    CASE(rotary_interleaved, Rotary(x[0], {.theta = 50, .first_position = 3, .interleaved = true})),
    CASE(attention, Attention(x[0], x[1], x[2])),
    CASE(attention_cached, Attention(x[0], x[1], x[2])),
    CASE(attention_full, Attention(x[0], x[1], x[2], {.causal = false, .scale = 0.3})),
    CASE(long_gelu, Gelu(x[0] + x[1])),
    CASE(long_softmax, Softmax(x[0])),
    CASE(long_layer_norm, LayerNorm(x[0], x[1], x[2])),
    CASE(long_cross_entropy, CrossEntropy(x[0], x[1])),
    CASE(long_embedding, Embedding(x[0], x[1])),
    CASE(long_attention, Attention(x[0], x[1], x[2])),
    CASE(attention_masked,
         Attention(x[0], x[1], x[2], {.padding_mask = x[3], .sequence_lengths = x[4]})),
    CASE(
        attention_window,
        Attention(x[0], x[1], x[2], {.window = 2, .padding_mask = x[3], .sequence_lengths = x[4]})),
    CASE(attention_both_ways,
         Attention(x[0], x[1], x[2],
                   {.causal = false, .window = 3, .padding_mask = x[3], .sequence_lengths = x[4]})),
    CASE(rotary_positions, Rotary(x[0], {.positions = x[1]})),
    CASE(gather, Gather(x[0], 0, x[1])),
    CASE(gather_integers, Gather(x[0], 1, x[1])),
    CASE(gather_bools, Gather(x[0], -1, x[1])),
    CASE(scatter_add, ScatterAdd(x[0], 1, x[1], x[2])),
    CASE(scatter_add_integers, ScatterAdd(x[0], 0, x[1], x[2])),
    CASE(sort, BothOf(Sort(x[0], 0))),
    CASE(sort_integers, BothOf(Sort(x[0], -1, true))),
    CASE(top_k, BothOf(TopK(x[0], 3))),
    CASE(top_k_smallest, BothOf(TopK(x[0], 2, 0, false))),
};

// Null if there is none.
const Tensor* FixtureOf(const std::string& name, std::string_view kind, size_t index) {
  const auto found = Fixtures("operators").find(absl::StrCat(name, ".", kind, index));
  return found != Fixtures("operators").end() ? &found->second : nullptr;
}

std::vector<Tensor> InputsOf(const std::string& name) {
  std::vector<Tensor> inputs;
  while (const Tensor* input = FixtureOf(name, "input", inputs.size())) inputs.push_back(*input);
  return inputs;
}

// In f32, a Partial gets addends that differ, so that an operator which isn't linear in them shows.
DTensor WithAddends(World& world, const Tensor& whole, const Layout& layout) {
  DTensor x = OrThrow(DTensor::FromWhole(world, whole, layout));
  if (whole.dtype() != DType::kF32 || layout.addend_count() == 1 ||
      !layout.mesh().Contains(world.rank()))
    return x;
  const bool is_first = layout.AddendOf(world.rank()) == 0;
  const auto others = static_cast<float>(layout.addend_count() - 1);
  Floats values = x.local().ToVector<float>();
  for (float& value : values) {
    if (layout.reduction() <= Reduction::kAvg) value += is_first ? 0.5f * others : -0.5f;
    if (layout.reduction() == Reduction::kMax && is_first) value -= 1;
  }
  x.local().CopyFrom(Tensor::FromVector(x.local().shape(), values));
  return x;
}

// Results are within a few roundings of the largest, or of 1 where terms of that size cancel. With
// no layouts, the tensors are local.
void CheckCase(World& world, const std::string& name, DType dtype,
               const std::vector<Layout>& layouts) {
  const double tolerance = 4 * (dtype == DType::kF32    ? 0x1p-21
                                : dtype == DType::kBF16 ? 0x1p-8
                                                        : 0x1p-11);
  std::string description = absl::StrCat(name, " in ", ToString(dtype));
  Tensors inputs;
  for (Tensor whole : InputsOf(name)) {
    if (IsFloating(whole.dtype())) whole = whole.To(dtype);
    const DTensor x = layouts.empty() ? DTensor::Local(world, whole)
                                      : WithAddends(world, whole, layouts[inputs.size()]);
    inputs.push_back(IsFloating(x.dtype()) ? x.RequireGrad() : x);
    absl::StrAppend(&description, ", ", x.layout().ToString());
  }
  SCOPED_TRACE(description);
  const Tensors outputs = kCases.at(name)(inputs);
  std::optional<DTensor> loss;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& expected = *FixtureOf(name, "output", i);
    EXPECT_TRUE(IsClose(outputs[i], expected, IsFloating(expected.dtype()) ? tolerance : 0, 1))
        << "output " << i;
    EXPECT_TRUE(outputs[i].dtype() == expected.dtype() ||
                (expected.dtype() == DType::kF32 && outputs[i].dtype() == dtype));
    const Tensor* weights = FixtureOf(name, "output_gradient", i);
    ASSERT_EQ(outputs[i].requires_grad(), weights != nullptr);
    if (weights == nullptr) continue;
    const Layout layout = autograd::WithoutPartials(outputs[i].bound_layout()).layout();
    const DTensor term = Sum(outputs[i] * OrThrow(DTensor::FromWhole(world, *weights, layout)));
    loss = loss ? *loss + term : term;
  }
  if (loss) Backward(*loss);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor* expected = FixtureOf(name, "input_gradient", i);
    ASSERT_EQ(inputs[i].grad().has_value(), expected != nullptr);
    if (expected == nullptr) continue;
    EXPECT_TRUE(IsClose(*inputs[i].grad(), *expected, tolerance, 1)) << "gradient " << i;
    EXPECT_EQ(inputs[i].grad()->bound_layout(),
              autograd::WithoutPartials(inputs[i].bound_layout()));
  }
}

// Of each case's combinations of layouts, at most `most`, by a fixed seed. DTENSOR_SWEEP=all takes
// all.
void Sweep(std::string_view mesh, DType dtype, int64_t most) {
  most =
      getenv("DTENSOR_SWEEP") != nullptr ? INT64_MAX : std::max<int64_t>(most / SweepStride(), 2);
  OnceOnRanks(OrThrow(DeviceMesh::Parse(mesh)).size(), [&](World& world) {
    Generator random(6);
    for (const auto& [name, function] : kCases) {
      std::vector<std::vector<Layout>> options;
      int64_t combinations = 1;
      for (const Tensor& input : InputsOf(name)) {
        options.push_back(EveryLayout(mesh, input.ndim(), {Reduction::kSum}));
        combinations *= std::ssize(options.back());
      }
      for (int64_t i = 0; i < std::min(combinations, most); ++i) {
        int64_t number = combinations <= most ? i : random.Below(combinations);
        std::vector<Layout> layouts;
        for (const std::vector<Layout>& of_input : options) {
          layouts.push_back(of_input[number % std::ssize(of_input)]);
          number /= std::ssize(of_input);
        }
        CheckCase(world, name, dtype, layouts);
      }
    }
  });
}

TEST(Operators, MatchPyTorchOnOneRank) {
  std::set<std::string> names;
  for (const auto& [key, tensor] : Fixtures("operators"))
    names.insert(key.substr(0, key.find('.')));
  ASSERT_EQ(names.size(), kCases.size());
  OnceOnRanks(1, [&](World& world) {
    for (const std::string& name : names) {
      for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16})
        CheckCase(world, name, dtype, {});
    }
  });
}

TEST(Operators, MatchInEveryLayoutOfALine) { Sweep("tp=3", DType::kF32, 216); }
TEST(Operators, MatchInBf16) { Sweep("tp=4", DType::kBF16, 16); }
TEST(Operators, MatchInTheLayoutsOfAGrid) { Sweep("dp=2,tp=2", DType::kF32, 60); }

// Sections, units, repeats, sizes, boxes, flat ranges, other reductions, and different meshes.
TEST(Operators, MatchInRandomLayoutsOfEveryKind) {
  const int count = getenv("DTENSOR_SWEEP") != nullptr ? 1000 : std::max(30 / SweepStride(), 2);
  OnceOnRanks(4, [&](World& world) {
    Generator random(7);
    for (const auto& [name, function] : kCases) {
      for (int i = 0; i < count; ++i) {
        std::vector<Layout> layouts;
        for (const Tensor& input : InputsOf(name)) {
          const auto suits = [&](const Layout& layout) {
            const bool shares_mesh =
                layouts.empty() || i % 2 == 0 || layout.mesh().SameArrangement(layouts[0].mesh());
            return shares_mesh &&
                   (IsFloating(input.dtype()) || layout.reduction() != Reduction::kAvg);
          };
          Layout layout = random.RandomLayout(input.shape(), 4);
          for (int tries = 0; !suits(layout) && (tries < 200 || layout.reduction()); ++tries)
            layout = random.RandomLayout(input.shape(), 4);
          layouts.push_back(layout);
        }
        CheckCase(world, name, DType::kF32, layouts);
      }
    }
  });
}

}  // namespace
}  // namespace dtensor::testing
