#include <cmath>
#include <filesystem>
#include <thread>

#include "absl/strings/str_cat.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/prepared_move.h"
#include "dtensor/testing/ranks.h"
#include "dtensor/testing/redistribute_checker.h"

namespace dtensor::testing {
namespace {

constexpr Memory kMemories[] = {Memory::kArena, Memory::kHeap, Memory::kArenaStrided,
                                Memory::kHeapStrided};

void SweepEveryPair(const char* mesh, const Shape& shape,
                    const std::vector<Reduction>& reductions) {
  const std::vector<Layout> layouts = EveryLayout(mesh, static_cast<int>(shape.size()), reductions);
  OnRanks(layouts.front().mesh().size(), [&](World& world) {
    int count = 0;
    for (const Layout& from : layouts) {
      for (const Layout& to : layouts) {
        if (++count % SweepStride() != 0) continue;
        const Move move{shape, from, to};
        ASSERT_TRUE(RedistributesCorrectly(world, move)) << move.ToString();
      }
    }
  });
}

const std::vector<Reduction> kEveryReduction(std::begin(kAllReductions), std::end(kAllReductions));

TEST(Redistribute, EveryPairOnALine) {
  SweepEveryPair("a=1", {3, 2}, kEveryReduction);
  SweepEveryPair("a=2", {}, kEveryReduction);
  SweepEveryPair("a=3", {4, 1, 5}, kEveryReduction);
  SweepEveryPair("a=4", {5, 10}, kEveryReduction);
  SweepEveryPair("a=3", {0, 2}, kEveryReduction);
}

TEST(Redistribute, EveryPairOnAGrid) {
  SweepEveryPair("a=2,b=2", {3, 1}, kEveryReduction);
  SweepEveryPair("a=2,b=3", {7, 5}, {Reduction::kSum, Reduction::kAvg});
}

TEST(Redistribute, EveryPairOnACube) { SweepEveryPair("a=2,b=2,c=2", {5}, {Reduction::kSum}); }

TEST(Redistribute, RandomLayoutsOfEveryKindInEveryMemory) {
  for (int world_seed = 0; world_seed < 14; ++world_seed) {
    Generator setup(world_seed);
    const int ranks = 2 + world_seed % 7;
    RunOptions options = TestOptions(kBothModes[world_seed % 2]);
    if (world_seed % 3 != 0) options.world.hosts = setup.RandomHosts(ranks);
    if (world_seed % 4 == 0) options.world.memory_budget = 1024;
    EXPECT_OK(TryOnRanks(
        ranks,
        [&](World& world) {
          for (int seed = 1000 * world_seed; seed < 1000 * world_seed + 400;
               seed += SweepStride()) {
            Generator random(seed);
            const Move move = random.RandomMove(ranks);
            const bool averages =
                move.from.reduction() == Reduction::kAvg || move.to.reduction() == Reduction::kAvg;
            const DType dtype = std::array{DType::kF32, DType::kF64, DType::kI32,
                                           DType::kI64}[random.Below(averages ? 2 : 4)];
            ASSERT_TRUE(RedistributesCorrectly(world, move, dtype, kMemories[random.Below(4)]))
                << "seed " << seed << ": " << move.ToString();
          }
        },
        options));
  }
}

// Rank 0 changes its way and its memory between the runs, which those that prepared must notice.
TEST(Redistribute, APreparedMoveTakesTheValuesOfEachRunFromPeersOfAnyKind) {
  OnRanks(3, [](World& world) {
    for (int seed = 0; seed < 160; seed += SweepStride()) {
      Generator random(seed);
      const Move move = random.RandomMove(world.size());
      const Memory memory = kMemories[Generator(seed + world.rank()).Below(5) % 3];
      const DTensor values = MakeSource(world, move);
      const DTensor source = MakeSource(world, move, DType::kF32, memory);
      const DTensor output = OrThrow(DTensor::Empty(world, move.shape, DType::kF32, move.to));
      const PreparedMove prepared = OrThrow(PreparedMove::Create(source, output));
      for (int run = 0; run < 7; ++run) {
        source.local().Fill(run);
        OrThrow(run == 1 ? prepared.Start().Wait() : prepared.Run());
        source.local().CopyFrom(values.local());
        output.local().Fill(-1);
        if (run % 2 == 0) OrThrow(Barrier(world, world.ranks()));
        OrThrow(
            world.rank() == 0 && run > 2
                ? MakeSource(world, move, DType::kF32, kMemories[run % 4]).RedistributeInto(output)
                : prepared.Run());
        ASSERT_TRUE(HoldsSource(output, move)) << "seed " << seed << ", run " << run;
      }
    }
  });
}

// Each rank changes between two places at moments of its own, and the moves share buffers.
TEST(Redistribute, ARepeatedMoveFollowsItsTensorsWhereverTheyAre) {
  for (const int ranks : {4, 6}) {
    OnRanks(ranks, [](World& world) {
      const auto on_line = [&](const char* placement) {
        return L(absl::StrCat("a=", world.size(), ":", placement));
      };
      struct Repeated {
        Move move;
        std::vector<DTensor> sources = {}, outputs = {};
        int source = 0, output = 0;
      };
      std::vector<Repeated> all;
      for (const auto& [from, to] :
           {std::pair{"S(0)", "R"}, {"P", "R"}, {"P(avg)", "S(1)"}, {"S(0)", "S(1)"}}) {
        Repeated& one = all.emplace_back(Move{{13, 12}, on_line(from), on_line(to)});
        for (const Memory memory : {Memory::kArena, Memory::kHeap}) {
          one.sources.push_back(MakeSource(world, one.move, DType::kF32, memory));
          one.outputs.push_back(
              OrThrow(DTensor::Empty(world, one.move.shape, DType::kF32, one.move.to)));
        }
      }
      Generator own(world.rank());
      for (int run = 0; run < 24; ++run) {
        for (Repeated& one : all) {
          one.source ^= own.OneIn(5) ? 1 : 0;
          one.output ^= own.OneIn(5) ? 1 : 0;
          for (const DTensor& tensor : {one.sources[1 - one.source], one.outputs[one.output]})
            tensor.local().Fill(-run);
          one.sources[one.source].local().CopyFrom(MakeSource(world, one.move).local());
          OrThrow(one.sources[one.source].RedistributeInto(one.outputs[one.output]));
          ASSERT_TRUE(HoldsSource(one.outputs[one.output], one.move))
              << one.move.ToString() << ", run " << run;
        }
      }
    });
  }
}

TEST(Redistribute, APreparedMoveIsCheckedLikeAnyOther) {
  const auto body = [](World& world) {
    const DTensor source = MakeSource(world, {{4, 4}, L("a=2:S(0)"), L("a=2:R")});
    const auto empty = [&](DType dtype, const char* layout) {
      return OrThrow(DTensor::Empty(world, {4, 4}, dtype, L(layout)));
    };
    EXPECT_TRUE(FailsWith(PreparedMove::Create(source, empty(DType::kI32, "a=2:R")),
                          "same shape and dtype"));
    std::optional<NoGradScope> no_gradients(std::in_place);
    const auto of_a_leaf = PreparedMove::Create(source.RequireGrad(), empty(DType::kF32, "a=2:R"));
    EXPECT_OK(of_a_leaf->Run());
    no_gradients.reset();
    EXPECT_TRUE(FailsWith(of_a_leaf->Run(), "passes no gradient"));

    const DTensor output = empty(DType::kF32, world.rank() == 0 ? "a=2:R" : "a=2:S(1)");
    const PreparedMove differs = OrThrow(PreparedMove::Create(source, output));
    EXPECT_TRUE(FailsWith(Outcome(world, differs.Run()), "made different calls"));
    EXPECT_TRUE(FailsWith(differs.Run(), "made different calls"));
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, body, TestOptions()), "made different calls"));
}

TEST(Redistribute, ReplicateToPartialKeepsTheValueAtCoordinateZero) {
  OnRanks(3, [](World& world) {
    const auto local_of = [&](Scalar value, DType dtype, const char* to) {
      const DTensor whole = OrThrow(DTensor::Full(world, {}, value, dtype, L("a=3:R")));
      const DTensor partial = OrThrow(whole.Redistribute(L(to)));
      EXPECT_EQ(partial.dtype(), dtype);
      EXPECT_EQ(OrThrow(partial.FullTensor()).At({}).ToDouble(), value.ToDouble());
      return partial.local().At({}).ToDouble();
    };
    EXPECT_EQ(local_of(7, DType::kI32, "a=3:P"), world.rank() == 0 ? 7 : 0);
    EXPECT_EQ(local_of(7, DType::kI32, "a=3:P(prod)"), world.rank() == 0 ? 7 : 1);
    for (const char* to : {"a=3:P(avg)", "a=3:P(max)", "a=3:P(min)"}) {
      EXPECT_EQ(local_of(7, DType::kF32, to), 7);
    }
    // Dividing it among the ranks would round it to zero.
    EXPECT_EQ(local_of(0x1p-149, DType::kF32, "a=3:P"), world.rank() == 0 ? 0x1p-149 : 0);
    EXPECT_EQ(local_of(0x1p-133, DType::kBF16, "a=3:P"), world.rank() == 0 ? 0x1p-133 : 0);
  });
}

TEST(Redistribute, ShardToPartialFillsWithTheIdentityOfEveryDType) {
  OnRanks(2, [](World& world) {
    for (const DType dtype : kAllDTypes) {
      const double value = dtype == DType::kBool ? 1 - world.rank()
                           : dtype == DType::kU8 ? 3 + world.rank()
                                                 : 7 * world.rank() - 3;
      const DTensor shards =
          OrThrow(DTensor::FromLocal(world, Tensor::Full({1}, value, dtype), L("a=2:S(0)"), {2}));
      for (const char* to : {"a=2:P", "a=2:P(prod)", "a=2:P(max)", "a=2:P(min)"}) {
        const int64_t before = world.stats().bytes_received;
        const DTensor partial = OrThrow(shards.Redistribute(L(to)));
        EXPECT_EQ(world.stats().bytes_received, before);
        EXPECT_EQ(OrThrow(partial.FullTensor()).ToVector<double>(),
                  OrThrow(shards.FullTensor()).ToVector<double>())
            << ToString(dtype) << " " << to;
      }
    }
  });
}

TEST(Redistribute, ReplicasOfAReductionAgreeToTheBit) {
  for (const int ranks_per_host : {6, 3, 2}) {
    RunOptions options = TestOptions();
    options.world.hosts = *Hosts::WithRanksPerHost(ranks_per_host);
    OnRanks(
        6,
        [](World& world) {
          for (const char* from : {"a=2,b=3:R,P", "a=2,b=3:P,R", "a=2,b=3:P(avg),P(avg)"}) {
            std::vector<float> values(500);
            for (size_t i = 0; i < values.size(); ++i) {
              values[i] = std::exp(
                  std::sin(static_cast<float>(i * (1 + L(from).AddendOf(world.rank())))) * 9);
            }
            const DTensor addends = OrThrow(
                DTensor::FromLocal(world, Tensor::FromVector({500}, values), L(from), {500}));
            EXPECT_OK(DTensor::FromLocal(world, OrThrow(addends.FullTensor()), L("a=6:R"), {500},
                                         DTensor::Check::kAcrossRanks));
          }
        },
        options);
  }
}

TEST(Redistribute, NarrowFloatsReduceOnTwoHostsAsOnOne) {
  // Either host's own result is outside the dtype's range.
  const struct {
    DType dtype;
    Reduction reduction;
    double by_host[2];
    double expected;
  } cases[] = {{DType::kF16, Reduction::kAvg, {40000, 40000}, 40000},
               {DType::kF16, Reduction::kSum, {40000, -39936}, 128},
               {DType::kF16, Reduction::kProd, {0x1p13, 0x1p-14}, 0.25},
               {DType::kE4M3, Reduction::kAvg, {384, 384}, 384},
               {DType::kE4M3, Reduction::kSum, {448, -320}, 256},
               {DType::kE5M2, Reduction::kAvg, {49152, 49152}, 49152},
               {DType::kE5M2, Reduction::kProd, {0x1p10, 0x1p-9}, 4}};
  RunOptions options = EveryWay().back();
  options.world.hosts = *Hosts::WithRanksPerHost(2);
  const auto body = [&](World& world) {
    for (const auto& [dtype, reduction, by_host, expected] : cases) {
      const std::string from = absl::StrCat("a=4:P(", ToString(reduction), ")");
      SCOPED_TRACE(absl::StrCat(ToString(dtype), " ", from));
      const Tensor own = Tensor::Full({8}, by_host[world.rank() / 2], dtype, world.allocator());
      const DTensor addends = OrThrow(DTensor::FromLocal(world, own, L(from), {8}));
      for (const Tensor& result :
           {OrThrow(addends.FullTensor()), OrThrow(addends.Redistribute({Shard{0}})).local(),
            OrThrow(addends.Redistribute(L("b=1@3:R"))).local(),
            OrThrow(AllReduce(world, world.ranks(), own, reduction)),
            OrThrow(ReduceScatter(world, world.ranks(), own, reduction))}) {
        EXPECT_EQ(result.ToVector<double>(), std::vector(result.num_elements(), expected));
      }
    }
  };
  EXPECT_OK(TryOnRanks(4, body, options));
}

TEST(Redistribute, CopiesOnceAndSharesWhatDoesNotChange) {
  OnRanks(2, [](World& world) {
    const DTensor rows = MakeSource(world, {{64, 64}, L("a=2,b=1:S(0),P"), L("a=2:R")});
    EXPECT_EQ(OrThrow(rows.Redistribute(L("a=2,b=1:S(-2),S(1)"))).local().bytes(),
              rows.local().bytes());
    EXPECT_EQ(world.stats().synchronizations, 0);
    const int64_t before = world.stats().arena_high_water_bytes;
    const DTensor whole = OrThrow(rows.Redistribute(L("a=2:R")));
    if (HasNetwork(world)) return;  // Between hosts, small messages are staged.
    EXPECT_EQ(world.stats().bytes_piped, 0);
    EXPECT_LE(world.stats().arena_high_water_bytes - before, whole.local().num_bytes() + 1024);
  });
}

TEST(Redistribute, StagesAnOutputThatOverlapsItsInput) {
  OnRanks(2, [](World& world) {
    const Move move{{40, 40}, L("a=2:S(0)"), L("a=2:S(1)")};
    const DTensor source = MakeSource(world, move);
    const DTensor output =
        OrThrow(DTensor::FromLocal(world, source.local().Reshape({40, 20}), move.to, move.shape));
    ASSERT_OK(source.RedistributeInto(output));
    EXPECT_TRUE(HoldsSource(output, move));
  });
}

TEST(Redistribute, AsynchronousCallsRunInOrderAndKeepTheirTensors) {
  OnRanks(3, [](World& world) {
    const Move move{{50, 31}, L("a=3:P"), L("a=3:S(1)")};
    const DTensor middle = OrThrow(DTensor::Empty(world, move.shape, DType::kF32, L("a=3:S(0)")));
    // The source is a temporary, and the second call reads what the first is still writing.
    Handle first = MakeSource(world, move).RedistributeIntoAsync(middle);
    Pending<DTensor> second = middle.RedistributeAsync(move.to);
    {
      const Pending<DTensor> dropped = middle.RedistributeAsync(L("a=3:R"));
    }
    // On a GPU it was the stream that waited.
    EXPECT_TRUE(first.IsDone() || world.backend() == Backend::kNccl);
    EXPECT_TRUE(HoldsSource(OrThrow(second.Wait()), move));
    EXPECT_OK(first.Wait());
    EXPECT_TRUE(FailsWith(middle.RedistributeAsync(L("a=3:S(2)")).Wait(), "dim 2 is out of range"));
  });
}

TEST(Redistribute, AsynchronousCallsProgressWithoutAWait) {
  OnRanks(2, [](World& world) {
    const Move move{{8, 8}, L("a=2:S(0)"), L("a=2:R")};
    const DTensor source = MakeSource(world, move);
    const std::string started = TempPath("started");
    // Rank 1 starts only once rank 0's call has returned.
    while (world.rank() == 1 && !std::filesystem::remove(started)) std::this_thread::yield();
    Pending<DTensor> pending = source.RedistributeAsync(move.to);
    if (world.rank() == 0) {
      EXPECT_FALSE(pending.IsDone());
      WriteTempFile("started", "");
    }
    while (!pending.IsDone()) std::this_thread::yield();
    EXPECT_TRUE(HoldsSource(OrThrow(pending.Wait()), move));
  });
}

TEST(Redistribute, LargeMovesTakeSeveralRoundsInEveryMemory) {
  RunOptions options = TestOptions();
  options.world.pipe_bytes = 1 << 16;
  options.world.memory_budget = 4 << 20;
  const std::pair<const char*, const char*> pairs[] = {
      {"a=4:S(0)", "a=4:R"},     {"a=4:S(1)", "a=4:R"},   {"a=4:S(0)", "a=4:S(1)"},
      {"a=4:P", "a=4:S(1)"},     {"a=4:P(avg)", "a=4:R"}, {"a=2,b=2:S(0),P", "a=2,b=2:S(0),S(1)"},
      {"a=3:P(max)", "a=1@3:R"}, {"a=1:R", "a=4:R"}};
  OnRanks(
      4,
      [&](World& world) {
        const Tensor whole = Tensor::Iota({512, 640}, DType::kF32);
        for (size_t index = 0; index < 4 * std::size(pairs); index += std::min(SweepStride(), 5)) {
          const auto [from, to] = pairs[index / 4];
          const auto in_memory = [&](const Layout& layout) {
            const Shape local =
                OrThrow(BoundLayout::Create(layout, whole.shape())).LocalShape(world.rank());
            return OrThrow(DTensor::FromLocal(
                world, MakeLocal(world, local, DType::kF32, kMemories[index % 4]), layout,
                whole.shape()));
          };
          const DTensor source = in_memory(L(from));
          for (const Piece& piece : source.Pieces())
            source.LocalView(piece).CopyFrom(whole.Slice(piece.box));
          const DTensor output = in_memory(L(to));
          ASSERT_OK(source.RedistributeInto(output));
          const int factor = L(from).reduction() == Reduction::kSum ? L(from).addend_count() : 1;
          for (const Piece& piece : output.Pieces()) {
            std::vector<float> expected = whole.Slice(piece.box).ToVector<float>();
            for (float& value : expected) value *= static_cast<float>(factor);
            ASSERT_TRUE(output.LocalView(piece).ToVector<float>() == expected)
                << from << " to " << to;
          }
        }
      },
      options);
}

TEST(Redistribute, LongTensorsOfShortRowsAgainAndAgain) {
  RunOptions options = TestOptions();
  options.world.compute_threads = 2;
  const auto body = [](World& world) {
    for (const char* from : {"a=2:S(1)", "a=2:S(1)", "a=2:P"}) {
      for (const Memory memory : {Memory::kArena, Memory::kHeap}) {
        const Move move{{23'001, 7}, L(from), L("a=2:R")};
        const DTensor source =
            MakeSource(world, move, DType::kF32, world.rank() == 0 ? Memory::kArena : memory);
        EXPECT_TRUE(HoldsSource(OrThrow(source.Redistribute(move.to)), move));
      }
    }
  };
  EXPECT_OK(TryOnRanks(2, body, options));
}

TEST(Redistribute, RandomBatchesMixEveryKindOfMove) {
  RunOptions options = TestOptions();
  options.world.memory_budget = 4 << 10;
  const std::vector<Layout> grid = EveryLayout("a=2,b=2", 2, {Reduction::kSum});
  OnRanks(
      4,
      [&](World& world) {
        for (int seed = 0; seed < 60; seed += SweepStride()) {
          Generator random(seed);
          std::vector<Move> moves;
          std::vector<DTensor> sources;
          std::vector<Layout> targets;
          const auto any = [&] { return grid[random.Below(std::ssize(grid))]; };
          while (moves.size() < 10) {
            moves.push_back(!moves.empty() && random.OneIn(3) ? moves.back()
                            : random.OneIn(3) ? random.RandomMove(4)
                                              : Move{{2 + random.Below(11), 8}, any(), any()});
            sources.push_back(
                MakeSource(world, moves.back(), DType::kF64, kMemories[(seed + world.rank()) % 4]));
            targets.push_back(moves.back().to);
          }
          const std::vector<DTensor> results = OrThrow(Redistribute(sources, targets));
          for (size_t i = 0; i < moves.size(); ++i) {
            ASSERT_TRUE(HoldsSource(results[i], moves[i])) << "seed " << seed << ", tensor " << i;
          }
        }
      },
      options);
}

TEST(Redistribute, OnAsManyRanksAsThereCanBe) {
  const int ranks = TestBackend::Current().most_ranks;
  SweepEveryPair(absl::StrCat("a=", ranks).c_str(), {2 * ranks, ranks}, {Reduction::kSum});
}

TEST(Redistribute, RanksOutsideBothLayoutsNeedNotCall) {
  OnRanks(4, [](World& world) {
    if (world.rank() == 0) return;
    const DTensor source = MakeSource(world, {{5}, L("a=1@3:R"), L("a=2@1:S(0)")});
    const std::vector<std::vector<float>> expected = {{}, {1, -2, 3}, {-4, 5}, {}};
    EXPECT_EQ(OrThrow(source.Redistribute(L("a=2@1:S(0)"))).local().ToVector<float>(),
              expected[world.rank()]);
  });
}

TEST(Redistribute, AThousandSmallTensorsShareTheirSynchronisations) {
  OnRanks(4, [](World& world) {
    const Move moves[] = {{{32, 32}, L("a=2,b=2:R,S(1)"), L("a=2,b=2:S(0),S(0)")},
                          {{1024}, L("a=4:P"), L("a=4:R")},
                          {{32, 32}, L("a=2:P(max)"), L("b=2@2:S(1)")},
                          {{32, 32}, L("a=4:R"), L("a=4:R")}};
    std::vector<DTensor> sources;
    std::vector<Layout> targets;
    for (int i = 0; i < 1000; ++i) {
      sources.push_back(i < 8 ? MakeSource(world, moves[i % 4], i < 4 ? DType::kF32 : DType::kI64)
                              : sources[i % 8]);
      targets.push_back(moves[i % 4].to);
    }
    const std::vector<DTensor> results = OrThrow(Redistribute(sources, targets));
    EXPECT_LE(world.stats().synchronizations, 4);
    if (world.backend() == Backend::kShm) {
      EXPECT_EQ(world.stats().synchronizations, 2);
    }
    for (int i = 0; i < 1000; i += 37) EXPECT_TRUE(HoldsSource(results[i], moves[i % 4])) << i;
    EXPECT_TRUE(HoldsSource(OrThrow(RedistributeAsync(sources, targets).Wait())[998], moves[2]));
    EXPECT_TRUE(OrThrow(Redistribute({}, {})).empty());
  });
}

TEST(Redistribute, StaysWithinTheMemoryBudget) {
  RunOptions options = TestOptions();
  options.world.memory_budget = 32 << 10;
  options.world.pipe_bytes = 1 << 20;
  for (const Memory memory : {Memory::kArena, Memory::kHeap}) {
    OnRanks(
        4,
        [&](World& world) {
          const Move move{{300, 200}, L("a=3:P"), L("b=1@3:R")};
          const DTensor source = MakeSource(world, move, DType::kF64, memory);
          const DTensor output = OrThrow(DTensor::Empty(world, move.shape, DType::kF64, move.to));
          const int64_t before = world.stats().arena_high_water_bytes;
          ASSERT_OK(source.RedistributeInto(output));
          // A tensor on the host is copied whole to a GPU.
          if (source.local().device() == world.device()) {
            EXPECT_LE(world.stats().arena_high_water_bytes - before, 32 << 10);
          }
          EXPECT_TRUE(HoldsSource(output, move));
        },
        options);
  }
}

TEST(Redistribute, ErrorsThatAllRanksComputeLeaveTheWorldUsable) {
  OnRanks(2, [](World& world) {
    const Move move{{4, 4}, L("a=2:S(0)"), L("a=2:R")};
    const DTensor source = MakeSource(world, move, DType::kI32);
    EXPECT_TRUE(FailsWith(source.Redistribute(L("a=2:S(2)")), "dim 2 is out of range"));
    EXPECT_TRUE(
        FailsWith(source.Redistribute(L("a=3:R")), "names rank 2, but the world has only 2 ranks"));
    EXPECT_TRUE(FailsWith(source.Redistribute(L("a=2:P(avg)")), "avg is not defined"));
    EXPECT_TRUE(FailsWith(source.Redistribute({Shard{0}, Replicate{}}), "give one per axis"));
    EXPECT_TRUE(FailsWith(
        source.RedistributeInto(OrThrow(DTensor::Empty(world, {4, 4}, DType::kF32, move.to))),
        "same shape and dtype"));
    EXPECT_TRUE(FailsWith(Redistribute({source}, {}), "one target per tensor"));
    EXPECT_TRUE(HoldsSource(OrThrow(source.Redistribute(move.to)), move));
  });
}

TEST(Redistribute, ABadTargetOnOneRankIsAnErrorOnEveryRank) {
  EXPECT_FALSE(TryOnRanks(
                   2,
                   [](World& world) {
                     const DTensor source = MakeSource(world, {{4, 4}, L("a=2:S(0)"), L("a=2:R")});
                     EXPECT_TRUE(FailsWith(
                         Outcome(world, source.Redistribute({Shard{1 + world.rank()}}).status()),
                         "dim 2 is out of range"));
                   },
                   TestOptions())
                   .ok());
}

TEST(Redistribute, EqualCallsForDifferentSubjectsAreAnErrorOnEveryRank) {
  for (const int ranks_per_host : {2, 1}) {
    RunOptions options = EveryWay().back();
    options.world.hosts = *Hosts::WithRanksPerHost(ranks_per_host);
    options.world.check_calls = ranks_per_host == 1;
    const auto body = [](World& world) {
      const Move move{{4, 4}, L("a=2:S(0)"), L("a=2:R")};
      const DTensor source = MakeSource(world, move);
      const ScopedValue same(Cause::Current().subject, "up");
      EXPECT_TRUE(HoldsSource(OrThrow(source.Redistribute(move.to)), move));
      const ScopedValue own(Cause::Current().subject, world.rank() == 0 ? "up" : "gate");
      EXPECT_FALSE(Outcome(world, source.RedistributeAsync(move.to).Wait().status()).ok());
    };
    EXPECT_TRUE(FailsWith(TryOnRanks(2, body, options), "rank 1 is in gate: Redistribute of"));
  }
}

TEST(Redistribute, DifferentTargetsAreAnErrorOnEveryRank) {
  for (const RunOptions& way : EveryWay()) {
    const absl::Status status = TryOnRanks(
        2,
        [](World& world) {
          const DTensor source = MakeSource(world, {{4, 4}, L("a=2:S(0)"), L("a=2:R")});
          const auto result = source.Redistribute(L(world.rank() == 0 ? "a=2:R" : "a=2:S(1)"));
          EXPECT_TRUE(FailsWith(Outcome(world, result.status()), "made different calls"));
        },
        way);
    EXPECT_TRUE(
        FailsWith(status, "rank 1 is in Redistribute of f32[4x4] from a=2:S(0) to a=2:S(1)"));
  }
}

}  // namespace
}  // namespace dtensor::testing
