// How the NCCL backend does its work, as the doubles count it.

#include <atomic>
#include <thread>

#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/testing/gpu/doubles.h"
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

void CheckCachedPlans(int64_t memory_budget, bool has_room_for_tables) {
  RunOptions options = TestOptions();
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
  CheckCachedPlans(16 << 10, /*has_room_for_tables=*/false);
  CheckCachedPlans(1 << 20, /*has_room_for_tables=*/true);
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

TEST(Nccl, AnAbortFreesARankThatIsConnectingToAnAbsentPeer) {
  const int64_t sends_before = gpu::CountsOf(0).sends;
  std::atomic<bool> has_returned = false;
  const auto body = [&](World& world) {
    if (world.rank() == 0) {
      const Tensor own = Tensor::Full({4}, 1, DType::kF32, world.allocator());
      EXPECT_TRUE(FailsWith(Send(world, own, 1), "rank 1: gave up"));
      has_returned = true;
      return;
    }
    while (gpu::CountsOf(0).sends == sends_before) std::this_thread::yield();
    EXPECT_FALSE(has_returned);
    world.Poison(absl::AbortedError("gave up")).IgnoreError();
  };
  EXPECT_FALSE(TryOnRanks(2, body, TestOptions()).ok());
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
