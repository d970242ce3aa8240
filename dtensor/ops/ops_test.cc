// What the sweep can't see: awkward values, what is moved, errors, and users' own operators.

#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/collectives/collectives.h"

#include <cmath>
#include <numeric>

#include "absl/strings/str_join.h"
#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/local.h"
#include "dtensor/dtensor/ops/operator.h"
#include "dtensor/dtensor/ops/random.h"
#include "dtensor/dtensor/trace.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

DTensor Ones(World& world, DimsView shape, std::string_view layout, DType dtype = DType::kF32) {
  return OrThrow(DTensor::Full(world, shape, 1, dtype, L(layout)));
}

TEST(Operators, ReduceUnevenAndEmptyShardsByTheTrueCount) {
  OnRanks(2, [](World& world) {
    EXPECT_EQ(Item(Mean(Spread(world, "tp=2:S(0)", {3}, {1, 2, 6}))), 3);
  });
  OnRanks(3, [](World& world) {
    const DTensor x = Spread(world, "tp=3:S(0)", {2}, {-3, -4});
    EXPECT_EQ(Item(Mean(x)), -3.5);
    EXPECT_EQ(Item(Max(x)), -3);
    EXPECT_EQ(Item(Norm(x)), 5);
  });
}

TEST(Operators, AlignOperandsThatAreCutInDifferentOrders) {
  OnceOnRanks(4, [](World& world) {
    const DTensor row = Spread(world, "a=2,b=2:S(1),S(1)", {1, 4}, {1, 2, 3, 4});
    const DTensor column = Spread(
        world, R"j({"mesh": "a=2,b=2", "placements": ["S(0)", "S(0)"], "order": ["b", "a"]})j",
        {4, 1}, {10, 20, 30, 40});
    EXPECT_EQ(Item(MatMul(row, column)), 300);
  });
}

TEST(Operators, ReduceAPartialBeforeWhatIsNotLinearInIt) {
  OnceOnRanks(2, [](World& world) {
    const DTensor x =
        FromLocal(LocalOf(world, {}, {world.rank() == 0 ? 3.0f : -5.0f}), L("tp=2:P"));
    EXPECT_EQ(Item(x + 10), 8);
    EXPECT_EQ(Item(x + Spread(world, "tp=2:R", {}, {10})), 8);
    EXPECT_EQ(Item(Relu(x)), 0);
    EXPECT_EQ(Item(x * x), 4);
    EXPECT_EQ(Item(x / 0), -INFINITY);
    EXPECT_EQ(Item(-INFINITY * x), INFINITY);
    EXPECT_EQ((x * 2 - x).layout(), L("tp=2:P"));
  });
}

TEST(Operators, ReduceAPartialBeforeAFactorThatMayBeInfinite) {
  OnceOnRanks(2, [](World& world) {
    // The value 2, as 3 and -1, and as 2 and 0.
    for (const float first : {3.0f, 2.0f}) {
      const DTensor addend = LocalOf(world, {1, 1}, {world.rank() == 0 ? first : 2 - first});
      const DTensor x = FromLocal(addend, L("tp=2:P"));
      const DTensor huge = Spread(world, "tp=2:R", {1, 1}, {INFINITY});
      const DTensor zero = Spread(world, "tp=2:R", {1, 1}, {0});
      const DTensor batch = Reshape(x, {1, 1, 1}), huge_batch = Reshape(huge, {1, 1, 1});
      for (const DTensor& y : {x * huge, huge * x, x / zero, x / Cast(zero, DType::kI32), x / 1e-40,
                               GatedSilu(huge, x), Linear(x, huge), Linear(huge, x),
                               MatMul(batch, huge_batch), MatMul(huge_batch, batch)}) {
        EXPECT_EQ(Item(y), INFINITY);
      }
      const DTensor factor = Spread(world, "tp=2:R", {1, 1}, {1}).RequireGrad();
      Backward(x * factor, huge);
      EXPECT_EQ(Item(*factor.grad()), INFINITY);
      EXPECT_EQ(Item(FromLocal(Cast(addend, DType::kF16), L("tp=2:P")) * 30000), 60000);
      const DTensor counts = Cast(Spread(world, "tp=2:R", {1, 1}, {30000}), DType::kI32);
      EXPECT_EQ(Item(FromLocal(Cast(addend, DType::kF16), L("tp=2:P")) * counts), 60000);
      // A mask is finite.
      const DTensor masked = x * Equal(zero, 0) / 4;
      EXPECT_EQ(masked.layout(), L("tp=2:P"));
      EXPECT_EQ(Item(masked), 0.5);
    }
  });
}

TEST(Operators, EndEveryRankAfterABadIdThatOneRankSees) {
  const auto body = [](World& world) {
    const DTensor ids = Cast(Spread(world, "dp=2:S(0)", {2}, {0, 3}), DType::kI64);
    try {
      // A GPU's other ranks may read the sum before they are told.
      const double sum = Item(Sum(Embedding(ids, Spread(world, "dp=2:R", {3, 1}, {1, 2, 3}))));
      EXPECT_TRUE(!world.device().is_cpu() && world.rank() == 0 && std::isnan(sum));
      OrThrow(Barrier(world, world.ranks()));
      ADD_FAILURE();
    } catch (const Error& error) {
      EXPECT_TRUE(FailsWith(error.status(), "the id 3"));
    }
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, body, EveryWay().back()), "the id 3"));
}

// Each value sits at every place of a vector, and in a remainder.
TEST(Operators, MatchTheCLibraryOverTheWholeRangeOfFloats) {
  Floats values = {0,      -0.0f, INFINITY, -INFINITY, NAN,  1e-42f, 3e38f,
                   -3e38f, 88.5f, 89,       -103,      -200, 1e5f,   39001};
  for (int i = -60; i <= 60; ++i) values.insert(values.end(), {powf(1.37f, i), -powf(1.29f, i)});
  const std::pair<DTensor (*)(const DTensor&), double (*)(double)> functions[] = {
      {Exp, std::exp},
      {Log, std::log},
      {Sqrt, std::sqrt},
      {Sin, std::sin},
      {Cos, std::cos},
      {Tanh, std::tanh},
      {Sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {Gelu, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {Relu, [](double x) { return x < 0 ? 0 : x; }}};
  OnceOnRanks(1, [&](World& world) {
    for (const auto& [ours, exact] : functions) {
      const Floats found = ValuesOf(ours(LocalOf(world, {std::ssize(values)}, values)));
      for (size_t i = 0; i < values.size(); ++i) {
        const Tensor expected = Tensor::Full({}, exact(values[i]), DType::kF32);
        EXPECT_TRUE(IsClose(Tensor::Full({}, found[i], DType::kF32), expected, 0x1p-21, 1))
            << "of " << values[i];
        const float alone = ValuesOf(ours(LocalOf(world, {}, {values[i]})))[0];
        EXPECT_TRUE(alone == found[i] || (std::isnan(alone) && std::isnan(found[i])))
            << "of " << values[i];
      }
    }
  });
}

TEST(Operators, PropagateNanAndTakeMaskedLogits) {
  OnceOnRanks(2, [](World& world) {
    for (const Floats& values : {Floats{1, NAN}, Floats{NAN, 1}}) {
      const DTensor x = Spread(world, "tp=2:S(0)", {2}, values);
      EXPECT_TRUE(std::isnan(Item(Max(x))) && std::isnan(Item(Min(x))));
      EXPECT_EQ(Item(ArgMax(x, 0)), std::isnan(values[0]) ? 0 : 1);
    }
    const DTensor logits = Spread(world, "tp=2:S(1)", {1, 4}, {-INFINITY, -INFINITY, 1000, 1000});
    EXPECT_EQ(ValuesOf(Softmax(logits)), (Floats{0, 0, 0.5, 0.5}));
    EXPECT_NEAR(Item(CrossEntropy(logits, Ones(world, {1}, "tp=2:R", DType::kI32) * 3)),
                std::log(2), 1e-6);
  });
}

// Several blocks and a remainder, several threads, and more dims than a kernel takes.
TEST(Operators, MatchDenseArithmeticOnLargeAndTransposedTensors) {
  RunOptions options = EveryWay().back();
  options.world.compute_threads = 3;
  const auto body = [](World& world) {
    constexpr int64_t kRows = 8301, kColumns = 33;
    Floats values(kRows * kColumns), by_row(kRows), by_column(kColumns), squares(kColumns);
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      values[i] = static_cast<float>(i * 7919 % 13 - 6);
      by_row[i / kColumns] += values[i];
      by_column[i % kColumns] += values[i];
      squares[i % kColumns] += values[i] * values[i];
    }
    const DTensor x = LocalOf(world, {kRows, kColumns}, values);
    EXPECT_EQ(ValuesOf(Sum(x, 1)), by_row);
    EXPECT_EQ(ValuesOf(Sum(x, 0)), by_column);
    EXPECT_EQ(ValuesOf(Sum(Cast(Transpose(x, 0, 1), DType::kI8), 1)), by_column);
    EXPECT_EQ(Item(Sum(x)), std::accumulate(values.begin(), values.end(), 0.0));
    EXPECT_EQ(ValuesOf(Sum(x * x, 0)), squares);
    const DTensor ones = LocalOf(world, {2, kRows}, Floats(2 * kRows, 1));
    EXPECT_EQ(ValuesOf(Slice(MatMul(ones, x), 0, 1, 2)), by_column);
    const DTensor cube = Transpose(
        Transpose(Transpose(Reshape(Slice(x, 0, 0, 64), {2, 2, 2, 2, 2, 2, 33}), 0, 5), 1, 4), 2,
        3);
    EXPECT_EQ(ValuesOf(cube * 1), ValuesOf(cube));
  };
  EXPECT_OK(TryOnRanks(1, body, options));
}

TEST(Operators, MoveNothingWhereALayoutCanSayTheResult) {
  OnceOnRanks(4, [](World& world) {
    const StrictScope strict;
    const Trace trace(world);
    // Nine query heads of 2 elements, in three groups, fused with their keys and values.
    const DTensor fused = Ones(
        world, {5, 30},
        R"({"mesh": "tp=4", "placements": [{"shard": 1, "sections": [18, 6, 6], "unit": [6, 2, 2]}]})");
    std::vector<DTensor> heads;
    for (const DTensor& part : Split(fused, 1, {18, 6, 6}))
      heads.push_back(Transpose(Reshape(part, {5, -1, 2}), 0, 1));
    const DTensor mixed = Attention(Rotary(heads[0]), Rotary(heads[1]), heads[2]);
    EXPECT_EQ(mixed.local().size(0), world.rank() < 3 ? 3 : 0);
    const DTensor rows = Ones(world, {7, 3}, "tp=4:S(0)");
    EXPECT_EQ(Split(Concat({rows, rows}, 0), 0, {7, 7})[1].layout(), rows.layout());
    EXPECT_EQ(Slice(rows, 0, 3, 5).local().size(0), world.rank() == 1 || world.rank() == 2 ? 1 : 0);
    EXPECT_EQ(
        Linear(Transpose(rows, 0, 1), Ones(world, {2, 7}, "tp=4:S(1)"), Ones(world, {2}, "tp=4:R"))
            .layout(),
        L("tp=4:P"));
    EXPECT_EQ(trace.records().size(), 0);
  });
}

TEST(Operators, MoveTheSmallerOperandAndNeverTheLogits) {
  OnceOnRanks(2, [](World& world) {
    const Trace trace(world);
    EXPECT_EQ(MatMul(Ones(world, {64, 8}, "tp=2:S(0)"), Ones(world, {8, 4}, "tp=2:S(1)")).layout(),
              L("tp=2:S(0)"));
    ASSERT_EQ(trace.records().size(), 1);
    const Trace::Record& record = trace.records()[0];
    EXPECT_EQ(
        absl::StrJoin({record.operation, record.collective, record.tensors, record.from, record.to},
                      " "),
        "MatMul all_gather f32[8x4] tp=2:S(1) tp=2:R");
    EXPECT_EQ(record.bytes_received, 8 * 2 * 4);

    const int64_t before = world.stats().bytes_received;
    const DTensor table = Ones(world, {1000, 6}, "tp=2:S(0)").RequireGrad();
    const DTensor ids = Ones(world, {4}, "tp=2:R", DType::kI64);
    const DTensor embedded = OrThrow(Embedding(ids, table).Redistribute({Replicate{}}));
    Backward(CrossEntropy(Linear(embedded, table), ids));
    OrThrow(world.Synchronize());
    // The embeddings, their gradient, and three numbers for each row.
    EXPECT_EQ(world.stats().bytes_received - before, (2 * 4 * 6 + 3 * 4) * 4);
  });
}

TEST(Operators, InStrictModeRefuseToRedistribute) {
  OnceOnRanks(2, [](World& world) {
    const DTensor rows = Ones(world, {4, 4}, "tp=2:S(0)"), whole = Ones(world, {4, 4}, "tp=2:R");
    {
      const StrictScope strict;
      EXPECT_TRUE(
          ThrowsWith([&] { rows + whole; },
                     "Add: strict mode forbids redistributing input 1 from tp=2:R to tp=2:S(0)"));
      EXPECT_EQ(Item(Sum(rows + OrThrow(whole.Redistribute({Shard{0}})))), 32);
      const StrictScope lenient(StrictScope::Allow::kLocalChanges);
      EXPECT_EQ(Item(Sum(rows + whole)), 32);
      EXPECT_TRUE(ThrowsWith([&] { Relu(Sum(rows)); }, "from tp=2:P to tp=2:R"));
    }
    EXPECT_EQ(Item(Relu(Sum(rows))), 16);
  });
}

TEST(Operators, NameWhatIsWrongAndLeaveTheWorldUsable) {
  OnceOnRanks(2, [](World& world) {
    const DTensor x = Ones(world, {4, 6}, "tp=2:S(0)"),
                  ids = Ones(world, {4}, "tp=2:R", DType::kI64);
    const DTensor heads = Reshape(x, {4, 3, 2});
    const auto on_host = [&](int id) {
      return OrThrow(
          DTensor::FromLocal(world, Tensor::Full({4}, id, DType::kI64), ids.layout(), {4}));
    };
    const std::pair<std::function<void()>, std::string_view> mistakes[] = {
        {[&] { x + ids; }, "Add: the shapes [4x6], [4] don't broadcast"},
        {[&] { MatMul(x, x); }, "k is both 6 and 4"},
        {[&] { Linear(x, Cast(x, DType::kBF16)); }, "Linear: one input is f32 and another bf16"},
        {[&] { Exp(Cast(x, DType::kF64)); }, "no arithmetic on f64"},
        {[&] { x* ToLocal(x); }, "one input is local and another is distributed"},
        {[&] { Sum(x, 2); }, "Sum: "},
        {[&] { Sum(x, {1, -1}); }, "named twice"},
        {[&] { Max(Slice(x, 1, 0, 0), 1); }, "no elements"},
        {[&] { Norm(x, 0); }, "p is 0"},
        {[&] { Reshape(x, {5, -1}); }, "can't reshape [4x6] to [5x-1]"},
        {[&] { Reshape(x, {-1, -1}); }, "can't reshape"},
        {[&] { Slice(x, 0, 2, 5); }, "2:5 is outside dim 0"},
        {[&] { Split(x, 0, {3, 2}); }, "don't make up dim 0"},
        {[&] { Concat({x, heads}, 0); }, "differ outside dim 0"},
        {[&] { Where(x, x, 0); }, "not bool"},
        {[&] { LayerNorm(x, Cast(ids, DType::kF32)); }, "doesn't fit the last dim"},
        {[&] { Embedding(on_host(4), x); }, "Embedding: the id 4 is outside the vocabulary of 4"},
        {[&] { CrossEntropy(x, on_host(-1)); }, "the id -1 is outside the vocabulary of 6"},
        {[&] { CrossEntropy(heads, ids); }, "a target for each row"},
        {[&] { Rotary(Slice(x, 1, 0, 3)); }, "no pairs"},
        {[&] { Attention(heads, Slice(heads, 0, 0, 3), Slice(heads, 0, 0, 3)); },
         "4 query heads can't be shared evenly among 3"},
        {[&] { Dropout(x, 1.5); }, "from 0 to 1"},
        {[&] { Item(x); }, "not one element"}};
    for (const auto& [mistake, words] : mistakes) EXPECT_TRUE(ThrowsWith(mistake, words));
    EXPECT_EQ(Item(Sum(x)), 24);
  });
}

TEST(Operators, AWrongTargetFailsTheWorldThoughNoRankReadsTheLoss) {
  const auto body = [](World& world) {
    const DTensor logits = Ones(world, {2, 3}, "tp=2:S(0)");
    const auto targets = [&](float last) {
      return Cast(Spread(world, "tp=2:S(0)", {2}, {0, last}), DType::kI64);
    };
    EXPECT_FLOAT_EQ(Item(CrossEntropy(logits, targets(-100))), std::log(3.0f));
    CrossEntropy(logits, targets(9));
    OrThrow(world.Synchronize());
    EXPECT_EQ(world.rank(), 0);
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, body, EveryWay().back()),
                        "CrossEntropy: the id 9 is outside the vocabulary of 3"));
}

TEST(Random, GivesTheSameBitsInEveryLayout) {
  OnceOnRanks(4, [](World& world) {
    const auto draw = [&](const DTensor& x) {
      RandomStream stream{.seed = 5};
      Floats all = ValuesOf(Dropout(x, 0.4, &stream));
      for (const auto fill : {FillUniform, FillNormal}) {
        const DTensor filled =
            x.layout().reduction()
                ? OrThrow(x.Redistribute(OrThrow(Layout::Replicated(x.layout().ranks()))))
                : x;
        fill(filled, -1, 2, &stream);
        std::ranges::copy(ValuesOf(filled), std::back_inserter(all));
      }
      return all;
    };
    const Floats alone = draw(LocalOf(world, {3, 5}, Floats(15, 1)));
    std::vector<Layout> layouts = {L("tp=2:S(0)"), L("tp=4:S(1)"), L("tp=4:P")};
    Generator random(8);
    while (layouts.size() < 40) layouts.push_back(random.RandomLayout({3, 5}, 4));
    for (const Layout& layout : layouts) {
      const Floats found = draw(OrThrow(DTensor::Full(world, {3, 5}, 1, DType::kF32, layout)));
      EXPECT_EQ(found, layout.mesh().Contains(world.rank()) ? alone : Floats()) << layout;
    }
  });
}

TEST(Random, RefusesReplicasWhoseStreamsDiffer) {
  OnceOnRanks(4, [](World& world) {
    constexpr std::string_view kWords = "have different random streams";
    const auto dp = static_cast<uint64_t>(world.rank() / 2);
    DefaultRandomStream(world) = {.seed = dp};
    for (const char* layout : {"dp=2,tp=2:R,S(0)", "tp=4:P"})
      EXPECT_TRUE(ThrowsWith([&] { Dropout(Ones(world, {8}, layout), 0.5); }, kWords));
    EXPECT_TRUE(ThrowsWith([&] { FillNormal(Ones(world, {8}, "dp=2,tp=2:R,R")); }, kWords));
    EXPECT_TRUE(ThrowsWith([&] { FillUniform(Ones(world, {8}, "dp=2,tp=2:R,R")); }, kWords));

    // Shards may have streams of their own.
    const DTensor x = Ones(world, {8}, "dp=2,tp=2:S(0),R");
    RandomStream same = DefaultRandomStream(world);
    const Floats whole = ValuesOf(Dropout(LocalOf(world, {8}, Floats(8, 1)), 0.5, &same));
    EXPECT_EQ(Dropout(x, 0.5).local().ToVector<float>(),
              Floats(whole.begin() + 4 * dp, whole.begin() + 4 * dp + 4));
    Dropout(x, 0.5);
    if (world.rank() == 3) ++DefaultRandomStream(world).draws;
    EXPECT_TRUE(ThrowsWith([&] { Dropout(Dropout(x, 0.5), 0.5); }, kWords));
  });
}

// Within five standard errors.
TEST(Random, HasTheRightMomentsAndANewValueForEachDrawAndSeed) {
  OnceOnRanks(2, [](World& world) {
    constexpr double kError = 5.0 / 200;
    const DTensor x = Ones(world, {200, 200}, "tp=2:S(1)"), y = Clone(x);
    const DTensor leaf = Clone(x).RequireGrad(), dropped = Dropout(leaf, 0.2);
    EXPECT_NEAR(Item(Mean(Cast(Equal(dropped, 0), DType::kF32))), 0.2, 0.4 * kError);
    Backward(Sum(dropped));
    EXPECT_EQ(ValuesOf(*leaf.grad()), ValuesOf(dropped));
    EXPECT_EQ(Item(Max(dropped)), 1.25);
    EXPECT_EQ(Item(Max(Dropout(x, 1))), 0);
    FillUniform(x);
    EXPECT_NEAR(Item(Mean(x)), 0.5, 0.29 * kError);
    EXPECT_TRUE(Item(Min(x)) >= 0 && Item(Max(x)) < 1);
    FillNormal(x);
    EXPECT_NEAR(Item(Mean(x * x)), 1, std::sqrt(2) * kError);
    EXPECT_NEAR(Item(Mean(Pow(x, 4))), 3, std::sqrt(96) * kError);
    for (const RandomStream other : {RandomStream{0, 4}, RandomStream{1, 3}}) {
      DefaultRandomStream(world) = other;
      FillNormal(y);
      EXPECT_NEAR(Item(Mean(x * y)), 0, kError);
    }
  });
}

// Each row's dot product, in plain C++.
DTensor RowDots(const DTensor& a, const DTensor& b, std::string dims = "rk,k->r") {
  return Apply({.name = "RowDots",
                .rule = {.dims = std::move(dims), .linear_in = {{0}, {1}}},
                .forward =
                    [](LocalForward& call) {
                      const Floats rows = call.input(0).ToVector<float>(),
                                   weights = call.input(1).ToVector<float>();
                      Floats dots(call.input(0).size(0));
                      for (size_t i = 0; i < rows.size(); ++i)
                        dots[i / weights.size()] += rows[i] * weights[i % weights.size()];
                      call.SetOutput(0, Tensor::FromVector({std::ssize(dots)}, dots,
                                                           call.world().allocator()));
                      call.KeepInput(0);
                    },
                .backward =
                    [](LocalBackward& call) {
                      const Floats rows = call.input(0).ToVector<float>(),
                                   g = call.output_gradient().ToVector<float>();
                      Floats sums(call.input_shape(1)[0]);
                      for (size_t i = 0; i < rows.size(); ++i)
                        sums[i % sums.size()] += rows[i] * g[i / sums.size()];
                      call.SetGradient(1, Tensor::FromVector(call.input_shape(1), sums,
                                                             call.world().allocator()));
                    }},
               {a, b});
}

TEST(CustomOperators, WorkInEveryLayoutFromTheirRule) {
  OnceOnRanks(4, [](World& world) {
    for (const Layout& first : EveryLayout("a=2,b=2", 2, {Reduction::kSum})) {
      for (const Layout& second : EveryLayout("a=2,b=2", 1, {Reduction::kSum})) {
        const DTensor b = Spread(world, second.ToString(), {3}, {1, 10, 100}).RequireGrad();
        const DTensor dots =
            RowDots(Spread(world, first.ToString(), {2, 3}, {1, 2, 3, 4, 5, 6}), b);
        EXPECT_EQ(ValuesOf(dots), (Floats{321, 654}));
        Backward(Sum(dots));
        EXPECT_EQ(ValuesOf(*b.grad()), (Floats{5, 7, 9}));
      }
    }
    const DTensor a = Ones(world, {2, 3}, "tp=4:R"), b = Ones(world, {3}, "tp=4:R");
    EXPECT_EQ(ValuesOf(RowDots(Ones(world, {2, 3}, "tp=4:P"), b * INFINITY)), Floats(2, INFINITY));
    EXPECT_TRUE(ThrowsWith([&] { RowDots(a, b, "rk,k"); }, "RowDots: the rule 'rk,k' needs one"));
    EXPECT_TRUE(ThrowsWith([&] { RowDots(a, b, "rk->r"); }, "has 1 input"));
    EXPECT_TRUE(ThrowsWith([&] { RowDots(a, b, "rk,k->n"); }, "doesn't give the size of n"));
    EXPECT_TRUE(
        ThrowsWith([&] { RowDots(a, b, "rk,k->k"); }, "output 0 is f32[2], and must be f32[3]"));
    EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(RowDots(a.RequireGrad(), b))); },
                           "the gradient of input 0 was not set"));
  });
}

TEST(LocalMap, RunsOnDeclaredPiecesAndSumsAReplicatedInputsGradient) {
  OnceOnRanks(3, [](World& world) {
    const DTensor x = Spread(world, "tp=3:S(1)", {2, 2}, {1, 2, 3, 4}).RequireGrad();
    const DTensor scale = Spread(world, "tp=3:R", {2}, {10, 100}).RequireGrad();
    const LocalFunction scaled = [](const std::vector<DTensor>& locals) {
      return std::vector{locals[0] * locals[1]};
    };
    const DTensor y =
        LocalMap(scaled, {x, scale},
                 {.inputs = {L("tp=3:S(0)"), std::nullopt}, .outputs = {L("tp=3:S(0)")}})[0];
    EXPECT_EQ(ValuesOf(y), (Floats{10, 200, 30, 400}));
    Backward(Sum(y));
    EXPECT_EQ(ValuesOf(*scale.grad()), (Floats{4, 6}));
    EXPECT_EQ(ValuesOf(*x.grad()), (Floats{10, 100, 10, 100}));
    EXPECT_TRUE(ThrowsWith([&] { LocalMap(scaled, {x, scale}, {.outputs = {L("tp=3:R")}}); },
                           "give gradient_placements"));
  });
}

}  // namespace
}  // namespace dtensor::testing
