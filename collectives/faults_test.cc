// Whatever goes wrong on one rank, the others get an error that names it, on every backend.

#include <filesystem>
#include <thread>

#include "dtensor/collectives/collectives.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

// Every rank's `call` must fail with `words`, and so must whatever it calls next.
void ExpectAllToFail(int ranks, const std::function<absl::Status(World&)>& call,
                     std::string_view words) {
  const auto body = [&](World& world) {
    const absl::Status first = Outcome(world, call(world));
    EXPECT_TRUE(FailsWith(first, words));
    EXPECT_EQ(Barrier(world, {world.rank()}), first);
  };
  for (const RunOptions& way : EveryWay())
    EXPECT_TRUE(FailsWith(TryOnRanks(ranks, body, way), words));
}

Tensor Ones(World& world, int64_t count) {
  return Tensor::Full({count}, 1, DType::kF32, world.allocator());
}

TEST(Faults, DifferentCallsNameBothRanksAndBothCalls) {
  ExpectAllToFail(
      2,
      [](World& w) {
        return w.rank() == 0 ? AllGather(w, w.ranks(), Ones(w, 4)).status() : Barrier(w, w.ranks());
      },
      "rank 0 is in all_gather of f32[8] along dim 0 in sizes 4,4 on ranks 0,1, but rank 1 is in "
      "barrier on ranks 0,1");
}

TEST(Faults, DifferentArgumentsAreDifferentCalls) {
  const std::function<absl::Status(World&)> calls[] = {
      [](World& w) { return AllReduce(w, w.ranks(), Ones(w, w.rank() == 2 ? 5 : 4)).status(); },
      [](World& w) {
        return AllReduce(w, w.ranks(), Ones(w, 4).To(w.rank() == 2 ? DType::kI32 : DType::kF32))
            .status();
      },
      [](World& w) {
        return AllReduce(w, w.ranks(), Ones(w, 4),
                         w.rank() == 2 ? Reduction::kMax : Reduction::kSum)
            .status();
      },
      [](World& w) {
        return AllGather(w, w.rank() == 2 ? std::vector{2, 1, 0} : w.ranks(), Ones(w, 0)).status();
      },
      [](World& w) { return Broadcast(w, w.ranks(), Ones(w, 4), w.rank() == 2 ? 1 : 0); },
  };
  for (const auto& call : calls) ExpectAllToFail(3, call, "and rank 2 made different calls");
  ExpectAllToFail(
      2,
      [](World& w) {
        return AllToAllSingle(w, w.ranks(), Ones(w, 2), {1, 1}, {1, w.rank() == 0 ? 0 : 1})
            .status();
      },
      "made different calls");
  ExpectAllToFail(
      2, [](World& w) { return Send(w, Ones(w, 1), 1 - w.rank()); },
      "but rank 1 is in send of f32[1] to rank 0");
  ExpectAllToFail(
      2, [](World& w) { return Receive(w, Ones(w, 1), 1 - w.rank()); }, "made different calls");
}

TEST(Faults, SmallCollectivesThatDifferAreNoticedAfterTheyHaveBeenRepeated) {
  for (const int scattering : {0b0001, 0b0011, 0b0101, 0b0110}) {
    ExpectAllToFail(
        4,
        [=](World& w) {
          const Tensor ones = Ones(w, 8);
          // A rank that is still in these may hear of the later failure, and then fails again.
          for (int run = 0; run < 3; ++run) AllGather(w, w.ranks(), ones).IgnoreError();
          for (int run = 0; run < 3; ++run) ReduceScatter(w, w.ranks(), ones).IgnoreError();
          return (scattering >> w.rank() & 1) != 0 ? ReduceScatter(w, w.ranks(), ones).status()
                                                   : AllGather(w, w.ranks(), ones).status();
        },
        "made different calls");
  }
}

TEST(Faults, AMistakeThatOnlyOneRankSeesPoisonsTheWorld) {
  ExpectAllToFail(
      2, [](World& w) { return AllGather(w, w.ranks(), Ones(w, 2), 0, {2, 3}).status(); },
      "rank 1: all_gather: this rank's size is given as 3");
  ExpectAllToFail(
      2, [](World& w) { return Broadcast(w, w.ranks(), Ones(w, 1).Expand({4}), 0); },
      "rank 1: broadcast");
  ExpectAllToFail(
      2, [](World& w) { return Barrier(w, w.rank() == 0 ? w.ranks() : std::vector{0}); },
      "rank 1: barrier: this rank is not in the group");
  ExpectAllToFail(
      2,
      [](World& w) {
        return AllGather(w, w.ranks(), Ones(w, 1).Expand({int64_t{1} << 45})).status();
      },
      "out of memory");
  ExpectAllToFail(
      2,
      [](World& w) {
        return w.rank() == 0 ? Barrier(w, w.ranks()) : w.Poison(absl::DataLossError("bad batch"));
      },
      "rank 1: bad batch");
}

TEST(Faults, AnOutputOfTheWrongShapePoisonsTheWorld) {
  ExpectAllToFail(
      2,
      [](World& w) {
        return AllGatherAsync(w, w.ranks(), Ones(w, 2), Ones(w, 4 + w.rank())).Wait();
      },
      "rank 1: all_gather");
}

TEST(Faults, AnErrorThatShouldBeSharedButIsNotPoisonsTheWorld) {
  ExpectAllToFail(
      2,
      [](World& w) {
        return ReduceScatter(w, w.ranks(), Ones(w, 4 + w.rank()), Reduction::kSum, 0, {2, 2})
            .status();
      },
      "rank 1 is in a call that failed (reduce_scatter: the sizes add up to 4, but dim 0 has 5)");
  ExpectAllToFail(
      2, [](World& w) { return AllGather(w, w.ranks(), Ones(w, 4), w.rank()).status(); },
      "dim 1 is out of range");
}

TEST(Faults, PendingCallsReturnTheFirstCause) {
  ExpectAllToFail(
      2,
      [](World& w) {
        if (w.rank() == 1) return w.Poison(absl::AbortedError("first"));
        const auto meeting = OrThrow(w.communicator().Prepare({.phases = {{.meet = {1}}}}));
        Handle earlier = w.communicator().Start(meeting, {}, {});
        Handle later = w.communicator().Start(meeting, {}, {});
        EXPECT_TRUE(FailsWith(later.Wait(), "first"));
        EXPECT_TRUE(FailsWith(w.Poison(absl::AbortedError("second")), "first"));
        return earlier.Wait();
      },
      "rank 1: first");
}

TEST(Faults, ARankThatEndsEarlyIsNamed) {
  const std::pair<std::function<void()>, const char*> endings[] = {
      {[] {}, "rank 1 has finished without making the call that rank"},
      {[] { throw std::runtime_error("no data"); }, "rank 1: no data"},
      {[] { Tensor().Reshape({2}); }, "rank 1: can't reshape"},
  };
  for (const auto& [end, words] : endings) {
    const auto body = [&](World& world) {
      if (world.rank() == 1) return end();
      EXPECT_TRUE(FailsWith(Barrier(world, world.ranks()), words));
    };
    for (const RunOptions& way : EveryWay())
      EXPECT_TRUE(FailsWith(TryOnRanks(3, body, way), words));
  }
}

TEST(Faults, TheRankAtTheEndOfALineOfWaitsIsNamedAtTheDeadline) {
  const auto body = [](World& world) {
    const std::string over = TempPath("over");
    ASSERT_OK(Barrier(world, world.ranks()));
    if (world.rank() == 3) {
      while (!std::filesystem::remove(over))
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      return;
    }
    // Ranks 0 and 1 wait only for ranks that are no more at fault than they are.
    const absl::Status status = Barrier(world, {world.rank(), world.rank() + 1});
    EXPECT_TRUE(FailsWith(status, "rank 3 has stalled"));
    EXPECT_TRUE(absl::IsDeadlineExceeded(status));
    if (world.rank() == 2) WriteTempFile("over", "");
  };
  RunOptions options = TestOptions();
  options.world.timeout = TestBackend::Current().short_timeout;
  for (const RunOptions& way : EveryWay(options)) {
    EXPECT_TRUE(FailsWith(TryOnRanks(4, body, way), "rank 3 has stalled"));
  }
}

}  // namespace
}  // namespace dtensor::testing
