// How the NCCL backend does its work, as the fakes count it.

#include <atomic>
#include <thread>

#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/internal/nccl/comms.h"
#include "dtensor/collectives/join.h"
#include "dtensor/testing/gpu/fakes.h"
#include "dtensor/testing/ranks.h"
#include "dtensor/testing/redistribute_checker.h"

namespace dtensor::testing {
namespace {

template <typename Call>
gpu::Counts CountsDuring(World& world, Call call) {
  const gpu::Counts before = gpu::CountsOf(world.device().index);
  call();
  return gpu::CountsOf(world.device().index) - before;
}

gpu::Counts CountMove(World& world, const Move& move, DType dtype = DType::kF32) {
  const DTensor source = MakeSource(world, move, dtype);
  std::optional<DTensor> result;
  const gpu::Counts counts =
      CountsDuring(world, [&] { result = OrThrow(source.Redistribute(move.to)); });
  EXPECT_TRUE(HoldsSource(*result, move)) << move.ToString();
  return counts;
}

TEST(Nccl, RegularStepsAreItsOwnCollectivesInPlace) {
  OnRanks(4, [](World& world) {
    for (const auto [from, to] : {std::pair{"a=4:S(0)", "a=4:R"},
                                  {"a=4:P", "a=4:R"},
                                  {"a=4:P", "a=4:S(0)"},
                                  {"a=2,b=2:R,S(0)", "a=2,b=2:R,R"},
                                  {"a=2,b=2:P,S(1)", "a=2,b=2:S(0),S(1)"}}) {
      const gpu::Counts counts = CountMove(world, {{8, 6}, L(from), L(to)});
      EXPECT_EQ(counts.collectives, 1) << from << " to " << to;
      EXPECT_EQ(counts.sends + counts.kernels_launched + counts.copies, 0) << from << " to " << to;
    }
    // Columns are packed or unpacked around the same collective.
    for (const auto [from, to] : {std::pair{"a=4:S(1)", "a=4:R"}, {"a=4:P", "a=4:S(1)"}}) {
      const gpu::Counts counts = CountMove(world, {{6, 8}, L(from), L(to)});
      EXPECT_EQ(counts.collectives, 1);
      EXPECT_EQ(counts.kernels_launched, 1);
    }
  });
}

TEST(Nccl, UnevenStepsAndReductionsThatItLacksAreSendsAndReceives) {
  OnRanks(4, [](World& world) {
    const gpu::Counts uneven = CountMove(world, {{7, 6}, L("a=4:S(0)"), L("a=4:R")});
    EXPECT_EQ(uneven.collectives, 0);
    EXPECT_EQ(uneven.sends, 3);
    // The pieces are contiguous, so the one kernel only copies this rank's own.
    EXPECT_EQ(uneven.kernels_launched, 1);
    EXPECT_EQ(CountMove(world, {{8, 6}, L("a=4:P(max)"), L("a=4:S(0)")}).collectives, 0);
    EXPECT_EQ(CountMove(world, {{8, 6}, L("a=4:P"), L("a=4:S(0)")}, DType::kI16).collectives, 0);
  });
}

TEST(Nccl, SplitsOnlyInACallOfTheWholeWorldAndOnlyOnce) {
  OnRanks(4, [](World& world) {
    const std::vector<int> pair = {world.rank() & 2, world.rank() | 1};
    const auto reduce_in_pair = [&] {
      return CountsDuring(world, [&] {
        const Tensor own = Tensor::Full({4}, world.rank(), DType::kF32, world.allocator());
        EXPECT_EQ(OrThrow(AllReduce(world, pair, own)).At({0}).ToInteger(), pair[0] + pair[1]);
      });
    };
    const gpu::Counts before = reduce_in_pair();
    EXPECT_EQ(before.splits + before.collectives, 0);
    EXPECT_EQ(CountMove(world, {{8}, L("a=2:P"), L("a=2:R")}).splits, 0);
    // The groups differ in whether their parts are even, and all must still take part in the split.
    EXPECT_EQ(CountMove(world, {{7}, L("a=2,b=2:S(0),S(0)"), L("a=2,b=2:S(0),R")}).splits, 1);
    EXPECT_EQ(CountMove(world, {{8}, L("a=2,b=2:S(0),P"), L("a=2,b=2:S(0),R")}).splits, 0);
    EXPECT_EQ(reduce_in_pair().collectives, 1);
  });
}

TEST(Nccl, OneKernelPacksAndOneUnpacksAThousandTensors) {
  OnRanks(4, [](World& world) {
    const Move move{{9, 10}, L("a=4:S(0)"), L("a=4:S(1)")};
    const std::vector<DTensor> sources(1000, MakeSource(world, move));
    std::vector<DTensor> results;
    const gpu::Counts counts = CountsDuring(world, [&] {
      results = OrThrow(Redistribute(sources, std::vector<Layout>(1000, move.to)));
    });
    EXPECT_LE(counts.kernels_launched, 2);
    EXPECT_LE(counts.sends, 3);
    EXPECT_TRUE(HoldsSource(results[777], move));
  });
}

RunOptions OnHostsOf(int ranks) {
  RunOptions options = TestOptions();
  options.world.hosts = *Hosts::WithRanksPerHost(ranks);
  return options;
}

TEST(Nccl, OnlyACallThatCrossesHostsHasTrailers) {
  const auto body = [](World& world) {
    const gpu::Counts within = CountMove(world, {{8}, L("a=2,b=2:R,P"), L("a=2,b=2:R,R")});
    EXPECT_EQ(within.collectives, 1);
    EXPECT_EQ(within.sends + within.kernels_launched + within.copies, 0);
    // One more collective, however many members and tensors there are.
    const Move move{{8}, L("a=4:S(0)"), L("a=4:R")};
    const std::vector<DTensor> sources(5, MakeSource(world, move));
    const gpu::Counts across = CountsDuring(
        world, [&] { OrThrow(Redistribute(sources, std::vector<Layout>(5, move.to))); });
    EXPECT_EQ(across.collectives, 5 + 1);
    EXPECT_EQ(across.kernels_launched, 2);
    EXPECT_EQ(across.sends, 0);
    // One more send to each peer on the other host.
    const Tensor own = Tensor::Zeros({4}, DType::kF32, world.allocator());
    const gpu::Counts pairwise =
        CountsDuring(world, [&] { OrThrow(AllToAllSingle(world, world.ranks(), own)); });
    EXPECT_EQ(pairwise.sends, 3 + 2);
    EXPECT_EQ(pairwise.kernels_launched, 1 + 2);
  };
  OnRanks(4, body, OnHostsOf(2));
}

void CheckCachedPlans(int ranks_per_host, int64_t memory_budget, bool has_room_for_tables) {
  RunOptions options = OnHostsOf(ranks_per_host);
  options.world.memory_budget = memory_budget;
  std::atomic<int> finished = 0;
  OnRanks(
      4,
      [&](World& world) {
        int round = 0;
        for (const Move& move : {Move{{40, 50}, L("a=4:S(0)"), L("a=4:S(1)")},
                                 Move{{40, 48}, L("a=4:P"), L("a=4:S(1)")},
                                 Move{{40, 50}, L("a=3:P"), L("a=1@3:R")}}) {
          const DTensor source = MakeSource(world, move);
          const DTensor output = OrThrow(DTensor::Empty(world, move.shape, DType::kF32, move.to));
          ASSERT_OK(source.RedistributeInto(output));
          output.local().Fill(0);
          ASSERT_OK(world.Synchronize());
          // Each rank makes all its calls before the next makes any.
          while (finished < 4 * round + world.rank()) std::this_thread::yield();
          const gpu::Counts counts = CountsDuring(world, [&] {
            for (int call = 0; call < 20; ++call) EXPECT_OK(source.RedistributeInto(output));
          });
          ++finished;
          ++round;
          EXPECT_EQ(counts.allocations + counts.host_waits, 0) << move.ToString();
          EXPECT_EQ(counts.threads_started, 0) << move.ToString();
          EXPECT_LE(counts.pageable_copies, has_room_for_tables ? 0 : counts.kernels_launched);
          EXPECT_LE(counts.copies, has_room_for_tables ? 0 : counts.kernels_launched);
          EXPECT_TRUE(HoldsSource(output, move));
        }
      },
      options);
}

TEST(Nccl, ACachedPlanAllocatesNothingStartsNoThreadAndNeverBlocksTheHost) {
  for (const int ranks_per_host : {4, 2}) {
    CheckCachedPlans(ranks_per_host, 16 << 10, /*has_room_for_tables=*/false);
    CheckCachedPlans(ranks_per_host, 1 << 20, /*has_room_for_tables=*/true);
  }
}

TEST(Nccl, TheNextRoundIsPackedWhileThisOneCrosses) {
  RunOptions options = TestOptions();
  options.world.memory_budget = 16 << 10;
  std::atomic<bool> has_counted = false;
  OnRanks(
      2,
      [&](World& world) {
        const Move move{{64, 64}, L("a=2:S(0)"), L("a=2:S(1)")};
        const DTensor source = MakeSource(world, move);
        ASSERT_OK(source.Redistribute(move.to));  // It connects.
        ASSERT_OK(world.Synchronize());
        while (world.rank() == 1 && !has_counted) std::this_thread::yield();
        std::optional<DTensor> result;
        const gpu::Counts counts = CountsDuring(world, [&] {
          result = OrThrow(source.Redistribute(move.to));
          gpu::RunAllThatCan(world.device().index);
        });
        if (!has_counted.exchange(true)) {
          EXPECT_EQ(counts.sends, 4);
          // The first transfer is still waiting for rank 1.
          EXPECT_EQ(counts.kernels_run, 2);
        }
        EXPECT_TRUE(HoldsSource(*result, move));
      },
      options);
}

TEST(Nccl, ADifferenceIsFoundEvenIfOneRankRunsFarAhead) {
  std::atomic<bool> is_ahead = false;
  const auto body = [&](World& world) {
    const Tensor own = Tensor::Full({4}, 1, DType::kF32, world.allocator());
    ASSERT_OK(Barrier(world, world.ranks()));  // It connects.
    while (world.rank() == 1 && !is_ahead) std::this_thread::yield();
    // To NCCL, a sum and an average are the same call.
    for (int call = 0; call < 300; ++call) {
      const bool differs = call == 3 && world.rank() == 1;
      AllReduceInPlace(world, world.ranks(), own, differs ? Reduction::kAvg : Reduction::kSum)
          .IgnoreError();
    }
    is_ahead = true;
    EXPECT_TRUE(ThrowsWith([&] { own.ToVector<float>(); }, "made different calls"));
  };
  EXPECT_FALSE(TryOnRanks(2, body, TestOptions()).ok());
}

// Rank 0 makes `call` alone. Once that has added to `count`, rank 1 fails.
void ExpectAnAbortToFree(int64_t gpu::Counts::* count, absl::Status (*call)(World&)) {
  std::atomic<int64_t> before = -1;
  std::atomic<bool> has_returned = false;
  const auto body = [&](World& world) {
    if (world.rank() == 0) {
      before = gpu::CountsOf(0).*count;
      EXPECT_TRUE(FailsWith(call(world), "rank 1: gave up"));
      has_returned = true;
    } else if (world.rank() == 1) {
      while (before < 0 || gpu::CountsOf(0).*count == before) std::this_thread::yield();
      EXPECT_FALSE(has_returned);
      world.Poison(absl::AbortedError("gave up")).IgnoreError();
    }
    while (!has_returned) std::this_thread::yield();
  };
  EXPECT_FALSE(TryOnRanks(4, body, TestOptions()).ok());
}

TEST(Nccl, AnAbortFreesARankThatConnectsOrSplitsWithoutItsPeers) {
  ExpectAnAbortToFree(&gpu::Counts::sends, [](World& world) {
    return Send(world, Tensor::Zeros({4}, DType::kF32, world.allocator()), 1);
  });
  ExpectAnAbortToFree(&gpu::Counts::splits, [](World& world) {
    const Move move{{8}, L("a=2,b=2:R,P"), L("a=2,b=2:R,R")};
    return MakeSource(world, move).Redistribute(move.to).status();
  });
}

TEST(Nccl, AnAbortNeedsNoCallOfCudaThatAStuckKernelCouldBlock) {
  nccl::Comms comms;
  comms.Open(nccl::Comms::MakeId(), 0, 1);
  const gpu::Counts before = gpu::CountsOf(0);
  comms.Abort();
  const gpu::Counts during = gpu::CountsOf(0) - before;
  EXPECT_EQ(during.live_communicators, -2);
  EXPECT_EQ(during.selections, 0);
}

TEST(Nccl, RefusesAWorldThatDiffersFromTheFirstInSharingGpus) {
  OnRanks(1, [](World&) {});
  const auto shared = JoinWorld({.backend = Backend::kNccl, .world = {.share_gpus = true}});
  EXPECT_TRUE(FailsWith(shared.status(),
                        "share_gpus must be the same in every nccl world of a process, and its "
                        "first didn't have it"));
  OnRanks(1, [](World&) {});
}

TEST(Nccl, SaysWhatToDoWithTheWrongGpus) {
  EXPECT_TRUE(FailsWith(TryOnRanks(
                            9, [](World&) {}, TestOptions()),
                        "this host has 9 ranks and 8 GPUs; start one rank per GPU"));
  const auto body = [](World& world) {
    const Tensor elsewhere = Tensor::Zeros({4}, DType::kF32, AllocatorOf(Device::Cuda(5)));
    AllReduce(world, world.ranks(), elsewhere).IgnoreError();
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, body, TestOptions()),
                        "is on cuda:5, but this rank's backend works on cuda:"));
  EXPECT_TRUE(
      FailsWith(RunRanks(2, body, TestOptions()), "works on cpu; copy it to the CPU, or use nccl"));
}

}  // namespace
}  // namespace dtensor::testing
