// Collectives that a model starts before it needs their results.

#include <cmath>

#include "absl/strings/str_cat.h"
#include "dtensor/dtensor.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/tensors.h"

namespace dtensor::testing {
namespace {

constexpr int64_t kChainWidth = 6;
constexpr int64_t kChainWeightBytes = kChainWidth * kChainWidth * sizeof(float);
// None, about one weight ahead, and the whole model.
const int64_t kWindows[] = {0, kChainWeightBytes, WorldOptions().overlap_bytes};

void WithWindow(int ranks, int64_t overlap_bytes, const RankBody& body) {
  RunOptions options = EveryWay().back();
  options.world.overlap_bytes = overlap_bytes;
  EXPECT_OK(TryOnRanks(ranks, body, options)) << "overlap_bytes " << overlap_bytes;
}

// Four layers, the first and last with one weight, in any order and any number of times.
class Chain : public nn::Module {
 public:
  explicit Chain(World& world) : Module(world) {
    DefaultRandomStream(world) = {.seed = 1};
    for (int i = 0; i < 4; ++i)
      layers_.push_back(Add<nn::Linear>(absl::StrCat(i), kChainWidth, kChainWidth,
                                        nn::LinearOptions{.bias = false}));
    Tie("3.weight", layers_[0]->weight());
  }

  std::vector<int> route = {0, 1, 2, 3};
  // This step of the route, and those before it, record no gradients.
  int last_frozen_step = -1;
  std::function<void(int step)> after_step = [](int) {};

 private:
  nn::Values Forward(const nn::Values& inputs) override {
    DTensor x = inputs[0];
    for (int step = 0; step < std::ssize(route); ++step) {
      std::optional<NoGradScope> no_grad;
      if (step <= last_frozen_step) no_grad.emplace();
      x = Tanh(layers_[route[step]](x));
      after_step(step);
    }
    return x;
  }

  std::vector<nn::Member<nn::Linear>> layers_;
};

Tensor ChainInput() {
  Floats values(5 * kChainWidth);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::cos(static_cast<float>(i));
  return Tensor::FromVector({5, kChainWidth}, values);
}

// Returns its input.
DTensor Parallelized(Chain& chain, std::string_view mesh_text, const nn::ParallelPlan& plan = {}) {
  const DeviceMesh mesh = OrThrow(DeviceMesh::Parse(mesh_text));
  nn::Parallelize(chain, mesh, plan);
  return OrThrow(DTensor::FromWhole(chain.world(), ChainInput(), nn::BatchLayout(mesh)));
}

DTensor TrainOnce(Chain& chain, const DTensor& x) {
  nn::Sgd optimizer(chain.Parameters(), {.learning_rate = 0.1});
  optimizer.ZeroGrad();
  DTensor y = chain(x);
  Backward(Sum(y * y));
  optimizer.Step();
  return y;
}

TEST(Overlap, TrainsAsOneDeviceDoesWhateverTheOrderOfLayers) {
  const std::vector<int> straight = {0, 1, 2, 3}, longer = {0, 1, 1, 2, 3, 2, 0, 1, 2, 3, 1};
  const std::vector<int> routes[] = {straight, straight, {0, 2, 1, 3}, {0, 2},
                                     longer,   longer,   longer,       straight};
  const nn::ParallelPlan plan = {{"[03]", nn::ColwiseParallel{.output = Replicate{}}},
                                 {"1", nn::ColwiseParallel()},
                                 {"2", nn::RowwiseParallel{.output = Replicate{}}}};
  for (const int64_t window : kWindows) {
    for (const char* mesh : {"fsdp=4", "fsdp=2,tp=2", "dp=2,fsdp=2"}) {
      WithWindow(4, window, [&](World& world) {
        Chain found(world), expected(world);
        const DTensor x = Parallelized(found, mesh, plan);
        for (int pass = 0; pass < std::ssize(routes); ++pass) {
          for (Chain* chain : {&found, &expected}) {
            chain->route = routes[pass];
            chain->last_frozen_step = pass == 5 ? 2 : -1;
          }
          const DTensor y = TrainOnce(expected, DTensor::Local(world, ChainInput()));
          EXPECT_TRUE(IsClose(TrainOnce(found, x), y.local(), 1e-4)) << mesh << ", pass " << pass;
        }
        for (const auto& [name, value] : expected.State())
          EXPECT_TRUE(IsClose(found.State().at(name), value.local(), 1e-4)) << mesh << " " << name;
      });
    }
  }
}

TEST(Overlap, GathersAheadByTheWindowAndReceivesNoMore) {
  const std::vector<int64_t> weights_after_step[] = {{1, 2, 3, 4}, {2, 3, 4, 4}, {4, 4, 4, 4}};
  for (int i = 0; i < 3; ++i) {
    WithWindow(2, kWindows[i], [&](World& world) {
      Chain chain(world);
      const DTensor x = Parallelized(chain, "fsdp=2");
      chain(x);
      const Trace trace(world);
      const auto weights_gathered = [&] {
        int64_t bytes = 0;
        for (const Trace::Record& record : trace.records())
          bytes += record.collective == "all_gather" ? record.bytes_received : 0;
        return bytes / (kChainWeightBytes / 2);
      };
      std::vector<int64_t> seen;
      chain.after_step = [&](int) { seen.push_back(weights_gathered()); };
      Backward(Sum(chain(x)));
      EXPECT_EQ(seen, weights_after_step[i]);
      // The first layer's input needs no gradient.
      EXPECT_EQ(weights_gathered(), 4 + 3);
    });
  }
}

TEST(Overlap, Float8WeightsHaveTheSameBitsWhenTheyAreCastEarly) {
  WithWindow(2, kWindows[2], [](World& world) {
    Chain early(world), on_use(world);
    for (Chain* chain : {&early, &on_use})
      nn::ConvertToFloat8(*chain, {.gather_weight_as_float8 = true});
    const DTensor x = Parallelized(early, "fsdp=2");
    Parallelized(on_use, "fsdp=2");
    for (int pass = 0; pass < 5; ++pass) {
      early.route = on_use.route = pass == 3 ? std::vector{0, 2, 1, 1} : std::vector{0, 1, 2, 3};
      // This leaves it no order to follow.
      const std::vector<int> route = std::exchange(on_use.route, {2});
      on_use(x);
      on_use.route = route;
      EXPECT_EQ(ValuesOf(TrainOnce(early, x)), ValuesOf(TrainOnce(on_use, x))) << pass;
    }
  });
}

TEST(Overlap, APassThatThrowsLeavesTheModelUsable) {
  WithWindow(2, kChainWeightBytes, [](World& world) {
    Chain chain(world);
    const DTensor x = Parallelized(chain, "fsdp=2");
    const Floats expected = ValuesOf(chain(x));
    chain.after_step = [](int) { throw Error(absl::AbortedError("enough")); };
    EXPECT_TRUE(ThrowsWith([&] { chain(x); }, "enough"));
    chain.after_step = [](int) {};
    for (int pass = 0; pass < 2; ++pass) EXPECT_EQ(ValuesOf(chain(x)), expected);
  });
}

TEST(Overlap, ACallThatOneRankGivesUpAtOnceKeepsTheOrder) {
  WithWindow(2, kWindows[2], [](World& world) {
    Chain chain(world);
    const DTensor x = Parallelized(chain, "fsdp=2");
    const Floats expected = ValuesOf(chain(x));
    if (world.rank() == 0) {
      EXPECT_TRUE(ThrowsWith([&] { chain.Call(nn::Values(std::vector<DTensor>(), {})); }, "0"));
    }
    EXPECT_EQ(ValuesOf(chain(x)), expected);
  });
}

TEST(Overlap, RanksKeepOneOrderWhenOnlyOneOfThemThrows) {
  const std::vector<int> straight = {0, 1, 2, 3}, crossed = {0, 2, 1, 3};
  // While it follows the order, with all gathers started, and after it has left the order.
  for (const auto& [route, last_step] : {std::pair(straight, 0), std::pair(crossed, 3)}) {
    WithWindow(2, kWindows[2], [&](World& world) {
      Chain found(world), expected(world);
      const DTensor x = Parallelized(found, "fsdp=2");
      found(x);
      found.route = expected.route = route;
      if (world.rank() == 0) {
        found.after_step = [&](int step) {
          if (step == last_step) throw Error(absl::AbortedError("enough"));
        };
        EXPECT_TRUE(ThrowsWith([&] { found(x); }, "enough"));
        found.after_step = [](int) {};
      } else {
        found(x);
      }
      EXPECT_TRUE(IsClose(found(x), expected(DTensor::Local(world, ChainInput())).local(), 1e-4));
    });
  }
}

TEST(Overlap, RanksThatUseDifferentParametersOfOneShapeAreTold) {
  // Without fsdp, the ranks first meet to sum the gradients.
  for (const auto& [mesh, window, earlier_passes] :
       {std::tuple("fsdp=2", kWindows[0], 0), std::tuple("fsdp=2", kWindows[1], 1),
        std::tuple("dp=2", kWindows[2], 0)}) {
    RunOptions options = EveryWay().back();
    options.world.overlap_bytes = window;
    const auto body = [&](World& world) {
      Chain chain(world);
      const DTensor x = Parallelized(chain, mesh);
      for (int pass = 0; pass < earlier_passes; ++pass) chain(x);
      chain.route = {world.rank() + 1};
      Item(Sum(TrainOnce(chain, x)));
    };
    const absl::Status status = TryOnRanks(2, body, options);
    EXPECT_TRUE(FailsWith(status, "rank 0 is in '1.weight': Redistribute")) << mesh;
    EXPECT_TRUE(FailsWith(status, "rank 1 is in '2.weight': Redistribute")) << mesh;
  }
  const auto two_models = [](World& world) {
    Chain first(world), second(world);
    const DTensor x = Parallelized(first, "fsdp=2");
    Parallelized(second, "fsdp=2");
    ValuesOf((world.rank() == 0 ? first : second)(x));
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, two_models, EveryWay().back()), "'0.weight' (number 2)"));
}

TEST(Overlap, APassThatThrowsLeavesNoFloat8ScaleBehind) {
  WithWindow(2, kWindows[2], [](World& world) {
    Chain chain(world);
    nn::ConvertToFloat8(chain);
    const DTensor x = Parallelized(chain, "fsdp=2");
    chain.after_step = [](int) { throw Error(absl::AbortedError("enough")); };
    EXPECT_TRUE(ThrowsWith([&] { chain(x); }, "enough"));
    chain.FindParameter("2.weight").value().local().Fill(0);
    EXPECT_EQ(ValuesOf(chain.FindModule("2")(x)), Floats(5 * kChainWidth));
  });
}

// Its second pass zeroes a weight that is yet to be used.
Floats OutputAfterAWrite(World& world, bool writes) {
  Chain chain(world);
  const DTensor x = Parallelized(chain, "fsdp=2");
  chain(x);
  chain.after_step = [&](int step) {
    if (step == 0 && writes) chain.FindParameter("2.weight").value().local().Fill(0);
  };
  return ValuesOf(chain(x));
}

TEST(Overlap, AWeightThatChangesAfterItsGatherBeganIsNeverUsedStale) {
  constexpr std::string_view kWords = "written to since its gather began";
  WithWindow(2, 0, [](World& world) {
    EXPECT_EQ(OutputAfterAWrite(world, true), Floats(5 * kChainWidth));
  });
  WithWindow(2, kWindows[2], [&](World& world) {
    EXPECT_TRUE(ThrowsWith([&] { OutputAfterAWrite(world, true); }, kWords));
  });
  const auto one_writes = [](World& world) { OutputAfterAWrite(world, world.rank() == 0); };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, one_writes, EveryWay().back()), kWords));
}

TEST(Overlap, ALateGradientIsFoundAfterTheReductionHasBegun) {
  for (const int64_t window : {kWindows[0], kWindows[2]}) {
    WithWindow(2, window, [&](World& world) {
      const Trace trace(world);
      std::string calls;
      // Only its gradients matter, which are constants.
      const Operator outer{.name = "Outer",
                           .rule = {"a,b->ab"},
                           .forward = [](LocalForward& call) { call.NewOutput().Fill(0); },
                           .backward =
                               [&](LocalBackward& call) {
                                 for (int input = 0; input < 2; ++input) {
                                   if (!call.needs_gradient(input)) continue;
                                   call.NewGradient(input).Fill(input + 1);
                                   absl::StrAppend(&calls, "input ", input, " after ",
                                                   trace.records().size(), " calls\n");
                                 }
                               },
                           .late_input = 1};
      const DTensor x = Spread(world, "tp=2:R", {1}, {1}).RequireGrad();
      const DTensor factors = Spread(world, "tp=2:S(0)", {2}, {1, 1}).RequireGrad();
      // Neither input is a leaf. Backward comes to the later one first.
      const DTensor weights = factors * 5;
      const DTensor y = Apply(outer, {x * 3, weights});
      Backward(y, y.Detach());
      EXPECT_EQ(ValuesOf(*x.grad()), (Floats{6}));
      EXPECT_EQ(ValuesOf(*factors.grad()), (Floats{10, 10}));
      EXPECT_EQ(calls, absl::StrCat("input 0 after 0 calls\ninput 1 after ", window > 0 ? 1 : 0,
                                    " calls\n"));
    });
  }
}

}  // namespace
}  // namespace dtensor::testing
