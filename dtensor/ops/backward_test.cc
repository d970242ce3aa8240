#include "dtensor/dtensor/ops/backward.h"

#include <thread>

#include "dtensor/dtensor/ops/local.h"
#include "dtensor/dtensor/ops/mesh_group.h"
#include "dtensor/dtensor/ops/operator.h"
#include "dtensor/dtensor/ops/ops.h"
#include "dtensor/tensor/internal/math/math.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

TEST(Backward, GivesEachAddendTheWholeGradient) {
  OnRanks(2, [](World& world) {
    for (const bool rewraps : {false, true}) {
      const DTensor terms =
          LocalOf(world, {2}, world.rank() == 0 ? Floats{1, 2} : Floats{3, 4}).RequireGrad();
      DTensor y = FromLocal(terms, L("tp=2:P"));
      if (rewraps) y = FromLocal(ToLocal(y), L("tp=2:P"));
      const DTensor loss = Sum(y * y);
      EXPECT_EQ(Item(loss), 52);
      Backward(loss);
      EXPECT_EQ(ValuesOf(*terms.grad()), (Floats{8, 12}));
    }
  });
}

TEST(Backward, SharesAnAveragesGradientAndRefusesAMaximums) {
  OnceOnRanks(2, [](World& world) {
    const DTensor terms = LocalOf(world, {1}, {1}).RequireGrad();
    Backward(FromLocal(ToLocal(FromLocal(terms, L("tp=2:P(avg)"))), L("tp=2:P(avg)")) * 6);
    EXPECT_EQ(Item(*terms.grad()), 3);
    EXPECT_TRUE(
        ThrowsWith([&] { FromLocal(terms, L("tp=2:P(max)")); }, "Partial(max) has no gradient"));
  });
}

TEST(Backward, GoesThroughRedistributeBetweenAnyLayouts) {
  OnceOnRanks(4, [](World& world) {
    Generator random(9);
    for (int i = 0; i < 200 / SweepStride(); ++i) {
      const Move move = random.RandomMove(4);
      const Tensor values = Tensor::Iota(move.shape, DType::kF32);
      const DTensor x = OrThrow(DTensor::FromWhole(world, values, move.from)).RequireGrad();
      const DTensor y =
          OrThrow(i % 2 == 0 ? (x * 1).Redistribute(move.to) : x.RedistributeAsync(move.to).Wait());
      Backward(Sum(y * y) / 2);
      EXPECT_TRUE(IsClose(*x.grad(), values, 1e-6)) << move.ToString();
    }
  });
}

TEST(Backward, TakesALocalGradientAsDeclared) {
  OnceOnRanks(3, [](World& world) {
    const DTensor x = Spread(world, "tp=3:R", {1}, {2}).RequireGrad();
    Backward(ToLocal(x, {Partial{}}) * (world.rank() + 1));
    EXPECT_EQ(Item(*x.grad()), 1 + 2 + 3);
    EXPECT_TRUE(ThrowsWith([&] { ToLocal(x, {Shard{0}}); }, "isn't cut as the tensor"));
    EXPECT_TRUE(FailsWith(ToLocal(x).Redistribute(x.layout()), "give it one with FromLocal"));
  });
}

TEST(Backward, RefusesAnUndeclaredGradientWhereReplicasDoDifferentWork) {
  OnceOnRanks(4, [](World& world) {
    const DTensor w = Spread(world, "dp=2,tp=2:R,S(0)", {2}, {1, 1}).RequireGrad();
    const auto is_refused = [](const DTensor& loss) {
      return ThrowsWith([&] { Backward(loss); }, "give Partial as its gradient's placement");
    };
    // Only one pair of replicas differs, and all four ranks hear of it.
    const int factor = world.rank() == 3 ? 4 : 3;
    EXPECT_TRUE(is_refused(ToLocal(w) * factor));
    // The ranks find equal gradients, which are parts of the whole all the same.
    EXPECT_TRUE(is_refused(Sum(FromLocal(ToLocal(w) * 3, L("dp=2,tp=2:S(0),S(0)")))));
    const LocalFunction scaled = [&](const std::vector<DTensor>& locals) {
      return std::vector{MeshGroup(world, w.layout().mesh(), {"dp"}).AllReduce(locals[0] * factor)};
    };
    EXPECT_TRUE(is_refused(Sum(LocalMap(scaled, {w}, {.outputs = {w.layout()}})[0])));
    const Layout repeated = OrThrow(
        Layout::Create(OrThrow(DeviceMesh::Parse("tp=4")), {Shard{.dim = 0, .repeat = {true}}}));
    EXPECT_TRUE(is_refused(ToLocal(OrThrow(w.Redistribute(repeated))) * factor));
    EXPECT_FALSE(w.grad());

    const auto gradient_of = [&](const DTensor& loss) {
      w.SetGrad(std::nullopt);
      Backward(loss);
      return ValuesOf(*w.grad());
    };
    EXPECT_EQ(gradient_of(ToLocal(w, {Partial{}, Shard{0}}) * factor), (Floats{6, 7}));
    EXPECT_EQ(gradient_of(ToLocal(w) * (world.rank() % 2 + 3)), (Floats{3, 4}));
    const DTensor summed =
        MeshGroup(world, w.layout().mesh(), {"dp"}).AllReduceGradient(ToLocal(w));
    EXPECT_EQ(gradient_of(Sum(FromLocal(summed * factor, L("dp=2,tp=2:S(0),S(0)")))),
              (Floats{6, 7}));
    // The same work, rounded differently on one rank.
    EXPECT_EQ(gradient_of(ToLocal(w) * (world.rank() == 3 ? 1 + 0x1p-23 : 1))[0], 1);
  });
}

TEST(Backward, RefusesAReplicaThatAGroupTakesForParts) {
  OnceOnRanks(4, [](World& world) {
    const DTensor w = Spread(world, "dp=2,tp=2:R,R", {2}, {1, 1}).RequireGrad();
    const MeshGroup tp(world, w.layout().mesh(), {"tp"});
    const std::function<DTensor(const DTensor&)> joins[] = {
        [&](const DTensor& x) { return tp.AllReduce(x); },
        [&](const DTensor& x) {
          return tp.AllGather(tp.ReduceScatter(x, 0), 0, {}, MeshGroup::Gradient::kSplit);
        },
        [&](const DTensor& x) { return tp.AllGather(x, 0, {}, MeshGroup::Gradient::kSplit); }};
    // Each rank finds 3, and the loss is 6 w.
    for (const auto& join : joins) {
      EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(join(ToLocal(w) * 3))); }, "left unsummed"));
      for (const DTensor& local :
           {ToLocal(w, {Replicate{}, Partial{}}), tp.AllReduceGradient(ToLocal(w))}) {
        w.SetGrad(std::nullopt);
        Backward(Sum(join(local * 3)));
        EXPECT_EQ(ValuesOf(*w.grad()), (Floats{6, 6}));
      }
    }
    // A group says nothing of the other axes.
    const DTensor rows = FromLocal(tp.AllReduceGradient(ToLocal(w)), L("dp=2,tp=2:S(0),S(0)"));
    EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(rows)); }, "left unsummed"));
  });
}

TEST(Backward, RefusesALossThatCameThroughACallWithNoGradient) {
  OnceOnRanks(2, [](World& world) {
    const Layout whole = L("tp=2:R");
    for (const char* layout : {"tp=2:S(0)", "tp=2:R"}) {
      const DTensor w = Spread(world, layout, {2}, {3, 4}).RequireGrad();
      const Tensor full = OrThrow(w.FullTensor());
      const Tensor buffer = Tensor::Zeros({3, 2}, DType::kF32), row = buffer.Slice(0, 1, 2);
      row.View({2}).CopyFrom(full);
      buffer.Slice(0, 2, 3).Fill(1);
      for (const DTensor& values :
           {OrThrow(DTensor::FromWhole(world, full, w.layout())),
            OrThrow(DTensor::FromWhole(world, buffer, whole)),
            OrThrow(DTensor::FromLocal(world, row, whole, {1, 2})),
            OrThrow(DTensor::Distribute(world, full.Clone(), whole)),
            OrThrow(DTensor::FromLocal(world, full.To(DType::kBF16), whole, {2})),
            FromLocal(Exp(DTensor::Local(world, full.Slice(0, 0, 1))), whole)}) {
        EXPECT_FALSE(values.requires_grad());
        EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(w) + Sum(values * values)); },
                               "computed from FullTensor() of one that requires a gradient"));
      }
      EXPECT_FALSE(w.grad());
      // Constants, and a new leaf.
      const DTensor copy = OrThrow(DTensor::FromWhole(world, full, whole)),
                    leaf = copy.RequireGrad();
      Backward(Sum(w * OrThrow(DTensor::FromWhole(world, OrThrow(w.Detach().FullTensor()), whole)) +
                   w * copy.Detach() + leaf));
      EXPECT_EQ(ValuesOf(*w.grad()), (Floats{6, 8}));
      EXPECT_EQ(ValuesOf(*leaf.grad()), (Floats{1, 1}));
      const DTensor output = OrThrow(DTensor::Empty(world, {2}, DType::kF32, whole));
      EXPECT_TRUE(ThrowsWith([&] { OrThrow(copy.RedistributeInto(output)); }, "no gradient"));
      // So are a buffer's other rows, a buffer that is used again, and weights that were loaded.
      const DTensor other_row = DTensor::Local(world, buffer.Slice(0, 0, 1));
      buffer.CopyFrom(Tensor::Full({3, 2}, 2, DType::kF32));
      const DTensor loaded = output.RequireGrad();
      loaded.local().CopyFrom(full);
      Backward(Sum(ToLocal(loaded) * other_row * DTensor::Local(world, buffer)));
      EXPECT_EQ(ValuesOf(*loaded.grad()), (Floats{12, 12}));
    }
    const MeshGroup group(world, whole.mesh(), {"tp"});
    const DTensor rows = LocalOf(world, {1}, {1}).RequireGrad();
    EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(rows) + Sum(group.ConcatUnevenRows(rows))); },
                           "use ConcatRows with sizes"));
    DTensor sum = rows * 2;
    const DTensor stale = sum;
    group.AllReduceSumInPlace(sum);
    EXPECT_TRUE(ThrowsWith([&] { Backward(stale * 1); }, "has the old gradient"));
  });
}

TEST(Backward, LosesNoGradientToRedistributeInto) {
  OnceOnRanks(2, [](World& world) {
    const DTensor w = Spread(world, "tp=2:S(0)", {2}, {3, 4}).RequireGrad();
    const DTensor output = Spread(world, "tp=2:R", {2}, {0, 0});
    // The plan is cached by then.
    EXPECT_OK(w.Detach().RedistributeInto(output));
    EXPECT_TRUE(FailsWith(w.RedistributeInto(output), "passes no gradient"));
    EXPECT_TRUE(FailsWith(RedistributeIntoAsync({w}, {output}).Wait(), "use Redistribute"));
    EXPECT_TRUE(FailsWith(output.RedistributeInto(w * 2), "overwrite an operator's result"));
    const DTensor gathered = OrThrow(w.Redistribute({Replicate{}}));
    EXPECT_OK(w.RedistributeInto(gathered));
    Backward(Sum(gathered * gathered));
    EXPECT_EQ(ValuesOf(*w.grad()), (Floats{6, 8}));
    const NoGradScope no_grad;
    EXPECT_OK(w.RedistributeInto(output));
    EXPECT_EQ(ValuesOf(output), (Floats{3, 4}));
  });
}

TEST(Backward, SumsSixteenBitGradientsInF32) {
  OnceOnRanks(1, [](World& world) {
    // Each is twice the integer at which adding 1 in that dtype stops.
    for (const auto& [dtype, count] :
         {std::pair(DType::kBF16, 512), std::pair(DType::kF16, 4096)}) {
      if (dtype == DType::kF16 && TestBackend::Current().backend != Backend::kShm) continue;
      const DTensor w = Cast(LocalOf(world, {1}, {1}), dtype).RequireGrad();
      for (int i = 0; i < count; ++i) Backward(w);
      EXPECT_EQ(w.grad()->dtype(), dtype);
      EXPECT_EQ(Item(*w.grad()), count);
      // A change to it counts, however it is made.
      math::Map(w.grad()->local(), math::Function::kCopy, 5);
      Backward(w);
      EXPECT_EQ(Item(*w.grad()), 6);
      // In one graph, at the leaf and at an operator's result.
      for (const DTensor& x : {w, w * 1}) {
        w.SetGrad(std::nullopt);
        DTensor total = x;
        for (int i = 1; i < count; ++i) total = total + x;
        Backward(total);
        EXPECT_EQ(Item(*w.grad()), count);
      }
    }
  });
}

TEST(Backward, AccumulatesWithoutChangingWhatItWasGiven) {
  OnceOnRanks(2, [](World& world) {
    const DTensor a = Spread(world, "tp=2:S(0)", {3}, {1, 2, 3}).RequireGrad(),
                  b = Clone(a).Detach().RequireGrad();
    const DTensor given = Spread(world, "tp=2:S(0)", {3}, {1, 10, 100});
    Backward(a + b + a, given);
    Backward(a + b, OrThrow(given.Redistribute({Partial{Reduction::kMax}})));
    EXPECT_EQ(ValuesOf(*a.grad()), (Floats{3, 30, 300}));
    EXPECT_EQ(ValuesOf(*b.grad()), (Floats{2, 20, 200}));
    EXPECT_EQ(ValuesOf(given), (Floats{1, 10, 100}));
    a.SetGrad(std::nullopt);
    Backward(Sum(Split(a * a.Detach(), 0, {1, 2})[1]));
    EXPECT_EQ(ValuesOf(*a.grad()), (Floats{0, 2, 3}));
    const NoGradScope no_grad;
    EXPECT_FALSE((a * a).requires_grad() || OrThrow(a.Redistribute({Replicate{}})).requires_grad());
    EXPECT_TRUE(ThrowsWith([&] { Backward(Sum(a)); }, "NoGradScope"));
  });
}

TEST(Backward, WalksAGraphThatTwoThreadsBuilt) {
  OnceOnRanks(1, [](World& world) {
    const DTensor x = LocalOf(world, {}, {1}).RequireGrad();
    DTensor y = x * 2 * 3;
    std::thread([&] { y = y * 5; }).join();
    Backward(y.RequireGrad());
    EXPECT_EQ(Item(*x.grad()), 30);
  });
}

TEST(Backward, IsRefusedWhereLocalPartsWouldGiveAWrongGradient) {
  OnceOnRanks(4, [](World& world) {
    const DTensor x = Spread(world, "tp=4:R", {2}, {1, 2}).RequireGrad();
    const Layout repeated =
        OrThrow(Layout::Create(x.layout().mesh(), {Shard{.dim = 0, .repeat = {true}}}));
    const auto same = [](const std::vector<DTensor>& locals) { return locals; };
    EXPECT_TRUE(ThrowsWith(
        [&] {
          LocalMap(same, {x}, {.inputs = {repeated}, .outputs = {repeated}, .shapes = {{2}}});
        },
        "repeats shards"));
    EXPECT_TRUE(FailsWith(ToLocal(x).Redistribute(OrThrow(Layout::Replicated({world.rank()}))),
                          "FromLocal"));
  });
}

TEST(Backward, FreesWhatWasSavedAsItGoes) {
  OnceOnRanks(1, [](World& world) {
    const DTensor x = LocalOf(world, {2}, {1, 2}).RequireGrad();
    Tensor factor = Tensor::Full({2}, 3, DType::kF32, world.allocator());
    const DTensor first =
        Apply({.name = "First",
               .rule = {"a->a"},
               .forward = [](LocalForward& call) { call.SetOutput(0, call.input(0)); },
               .backward =
                   [&](LocalBackward& call) {
                     EXPECT_TRUE(factor.storage().is_unique());
                     call.SetGradient(0, call.output_gradient());
                   }},
              {x});
    const DTensor loss = Sum(first * DTensor::Local(world, factor));
    EXPECT_FALSE(factor.storage().is_unique());
    Backward(loss);
    EXPECT_EQ(ValuesOf(*x.grad()), (Floats{3, 3}));
    EXPECT_TRUE(ThrowsWith([&] { Backward(loss); }, "freed what it saved"));
  });
}

TEST(Backward, RefusesASavedTensorThatHasChanged) {
  OnceOnRanks(2, [](World& world) {
    const DTensor x = Spread(world, "tp=2:S(0)", {2}, {1, 2}).RequireGrad();
    const DTensor loss = Sum(Exp(x));
    OrThrow(Spread(world, "tp=2:R", {2}, {3, 4}).RedistributeInto(x));
    EXPECT_TRUE(ThrowsWith([&] { Backward(loss); },
                           "Exp, backward: a tensor that its gradient needs has been written to"));
    EXPECT_TRUE(ThrowsWith([&] { Backward(x); }, "reduce it to one element"));
  });
}

TEST(Backward, ReducesLargeGradientsWhileItGoesOn) {
  OnceOnRanks(2, [](World& world) {
    // Each gradient is Partial, and fills a batch.
    const auto leaf = [&] {
      return OrThrow(DTensor::Zeros(world, {1 << 23}, DType::kF32, L("dp=2:R"))).RequireGrad();
    };
    const auto share = [&](const DTensor& x) {
      return Slice(ToLocal(x, {Partial{}}), 0, 1, 2) * (world.rank() + 1);
    };
    const DTensor first = leaf(), second = leaf();
    Backward(share(first) + share(second) * 10);
    EXPECT_EQ(ValuesOf(Slice(*first.grad(), 0, 0, 3)), (Floats{0, 3, 0}));
    EXPECT_EQ(ValuesOf(Slice(*second.grad(), 0, 0, 3)), (Floats{0, 30, 0}));
  });
}

TEST(Backward, WalksAndFreesAVeryLongChain) {
  const int length =
      TestBackend::Current().backend == Backend::kShm ? 100'000 / SweepStride() : 100;
  OnceOnRanks(1, [&](World& world) {
    const DTensor x = LocalOf(world, {}, {0}).RequireGrad();
    DTensor y = x;
    for (int i = 0; i < length; ++i) y = y + x;
    Backward(y);
    EXPECT_EQ(Item(*x.grad()), length + 1);
  });
}

}  // namespace
}  // namespace dtensor::testing
