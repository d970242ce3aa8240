// What only shared memory does: it sees deaths and deadlocks at once, and has an arena.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "dtensor/base/interrupt.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/internal/shm/shm_transport.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

using std::chrono::milliseconds;
constexpr RunOptions::Mode kProcesses = RunOptions::Mode::kProcesses;

int64_t OpenFiles() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

class Faults : public ::testing::Test {
  void TearDown() override {
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a process is left";
    EXPECT_EQ(OpenFiles(), open_files_);
  }

  const int64_t open_files_ = OpenFiles();
};

Tensor Ones(int64_t count) { return Tensor::Full({count}, 1, DType::kF32); }

TEST_F(Faults, ACircleOfWaitsIsFoundLongBeforeTheDeadline) {
  for (const RunOptions& way : EveryWay()) {
    const auto send = [](World& world) {
      EXPECT_TRUE(FailsWith(Send(world, Ones(1), (world.rank() + 1) % 3), "are deadlocked: rank"));
    };
    EXPECT_TRUE(FailsWith(TryOnRanks(3, send, way), "are deadlocked: rank"));
  }
}

TEST_F(Faults, ARankThatExitsIsNamed) {
  const auto body = [](World& world) {
    if (world.rank() == 1) _exit(0);
    EXPECT_TRUE(FailsWith(Barrier(world, world.ranks()), "rank 1"));
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(2, body, TestOptions(kProcesses)), "rank 1"));
}

TEST_F(Faults, AKillAtAnyMomentGivesAnErrorAndNeverAWrongValue) {
  for (int seed = 0; seed < 40; seed += kSweepStride) {
    std::mt19937 random(seed);
    const int ranks = 2 + static_cast<int>(random() % 3);
    const int victim = static_cast<int>(random() % ranks);
    const auto delay = std::chrono::microseconds(random() % 3000);
    const std::string words = absl::StrCat("rank ", victim, " died");
    EXPECT_TRUE(FailsWith(
        TryOnRanks(
            ranks,
            [&](World& world) {
              const Tensor own = Tensor::Empty({3000}, DType::kI32,
                                               seed % 2 == 0 ? world.allocator() : HeapAllocator());
              if (world.rank() == victim) {
                std::thread([delay] {
                  std::this_thread::sleep_for(delay);
                  kill(getpid(), SIGKILL);
                }).detach();
              }
              for (int round = 0;; ++round) {
                own.Fill(round);
                const absl::StatusOr<Tensor> sum = AllReduce(world, world.ranks(), own);
                if (!sum.ok()) {
                  EXPECT_TRUE(FailsWith(sum, words));
                  return;
                }
                ASSERT_EQ(sum->ToVector<int32_t>(), std::vector<int32_t>(3000, round * ranks));
              }
            },
            TestOptions(kProcesses)),
        words))
        << "seed " << seed;
  }
}

TEST_F(Faults, ADeathIsNoticedWithNoLauncherToReportIt) {
  const auto segment = OrThrow(Segment::Create(2));
  const pid_t child = fork();
  const Membership membership{segment, child == 0 ? 1 : 0, 2, {1, 2}};
  World world(std::make_unique<shm::ShmTransport>(membership, WorldOptions()), {});
  EXPECT_OK(Barrier(world, world.ranks()));
  if (child == 0) {
    // Once rank 0 waits for it, so that the first barrier is over for both.
    while (segment->channel(0, 1).posted != 2) std::this_thread::yield();
    kill(getpid(), SIGKILL);
  }
  EXPECT_TRUE(FailsWith(Barrier(world, world.ranks()), "rank 1 died while rank 0 was in barrier"));
  waitpid(child, nullptr, 0);
}

TEST_F(Faults, AStalledRankIsNamedAtTheDeadlineAndThenKilled) {
  RunOptions options = TestOptions(kProcesses);
  options.world.timeout = milliseconds(1000);
  options.grace_period = milliseconds(200);
  const absl::Status status = TryOnRanks(
      3,
      [](World& world) {
        if (world.rank() == 2) kill(getpid(), SIGSTOP);
        // Rank 0 waits only for rank 1, which is no more at fault than it is.
        EXPECT_TRUE(
            FailsWith(Barrier(world, {world.rank(), world.rank() + 1}), "rank 2 has stalled"));
      },
      options);
  EXPECT_TRUE(absl::IsDeadlineExceeded(status)) << status;
}

TEST_F(Faults, ARankThatStallsWhileItWaitsIsNamedAndNotTheOneThatItAwaited) {
  RunOptions options = TestOptions(kProcesses);
  options.world.timeout = milliseconds(2000);
  options.grace_period = milliseconds(200);
  const auto body = [](World& world) {
    if (world.rank() == 1) {
      std::signal(SIGALRM, [](int) { raise(SIGSTOP); });
      ualarm(100'000, 0);
    }
    if (world.rank() == 2) std::this_thread::sleep_for(milliseconds(700));
    // Rank 2 passes the first barrier, which rank 1 has entered, and waits at the second.
    absl::Status status;
    while (status.ok()) status = Barrier(world, {1, world.rank() == 0 ? 0 : 2});
    EXPECT_TRUE(FailsWith(status, "rank 1 has stalled"));
  };
  EXPECT_TRUE(FailsWith(TryOnRanks(3, body, options), "rank 1 has stalled"));
}

TEST_F(Faults, AWaitEndsAtAnInterruptOrAtAShorterTimeout) {
  for (const std::string way : {"stopped", "stopped in the background", "stalled"}) {
    const auto body = [&](World& world) {
      if (world.rank() == 1) {
        while (!world.HasGone(0)) std::this_thread::sleep_for(milliseconds(1));
        return;
      }
      EXPECT_FALSE(world.HasGone(1));
      std::optional<InterruptScope> scope;
      if (way == "stalled") {
        EXPECT_OK(world.SetTimeout(milliseconds(20)));
      } else {
        scope.emplace([] { return absl::CancelledError("stopped"); });
      }
      Handle handle = way.size() > 7 ? BarrierAsync(world, world.ranks())
                                     : Handle(Barrier(world, world.ranks()));
      std::this_thread::sleep_for(milliseconds(10));
      EXPECT_TRUE(FailsWith(handle.Wait(), way.substr(0, 7)));
    };
    EXPECT_TRUE(
        FailsWith(TryOnRanks(2, body, TestOptions(RunOptions::Mode::kThreads)), way.substr(0, 7)));
  }
}

TEST_F(Faults, RanksDieWithTheirLauncher) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const pid_t launcher = fork();
  if (launcher == 0) {
    RunRanks(2, [&](World&) {
      if (write(ends[1], "!", 1) == 1) pause();
    }).IgnoreError();
    _exit(0);
  }
  close(ends[1]);
  char byte = 0;
  for (int rank = 0; rank < 2; ++rank) EXPECT_EQ(read(ends[0], &byte, 1), 1);
  kill(launcher, SIGKILL);
  waitpid(launcher, nullptr, 0);
  // The pipe ends only when no rank is left to hold it open.
  EXPECT_EQ(read(ends[0], &byte, 1), 0);
  close(ends[0]);
}

TEST_F(Faults, BadLaunchesAreRefused) {
  EXPECT_TRUE(FailsWith(RunRanks(0, [](World&) {}), "use 1 to 1024"));
  EXPECT_TRUE(FailsWith(RunRanks(2, [](World&) {}, {.world = {.timeout = {}}}), "timeout"));
  EXPECT_TRUE(FailsWith(RunRanks(2, [](World&) {}, {.world = {.hosts = *Hosts::FromList({0})}}),
                        "each of the 2 ranks"));
}

// A sender goes on, and reuses its tensor, while its reader may still be at the last inline
// message.
TEST(InlineMessages, AreNeverOverwrittenBeforeTheyAreRead) {
  RunOptions options = TestOptions();
  options.world.pipe_bytes = WorldOptions().pipe_bytes;
  OnRanks(
      3,
      [](World& world) {
        std::mt19937 random(world.size());
        for (int round = 0; round < 3000 / kSweepStride; ++round) {
          // Some are too large for an inline message.
          const int64_t count =
              1 + static_cast<int64_t>(random() % (random() % 8 == 0 ? 6000 : 100));
          const int root = round / 50 % 3;
          const Tensor values =
              Tensor::Full({count, 2}, world.rank() == root ? round : -1, DType::kI32)
                  .Slice(1, 0, 1 + round % 2);
          ASSERT_OK(Broadcast(world, world.ranks(), values, root));
          ASSERT_EQ(values.ToVector<int32_t>(), std::vector<int32_t>(values.num_elements(), round));
          values.Fill(-2);
        }
      },
      options);
}

TEST(Arena, OutlivesItsWorldAndGivesIdlePagesBack) {
  Tensor kept;
  RunOptions options = TestOptions();
  options.world.idle_pool_bytes = 1 << 20;
  EXPECT_OK(TryOnRanks(
      1,
      [&](World& world) {
        kept = Tensor::Full({100}, 7, DType::kI32, world.allocator());
        std::byte* freed =
            Tensor::Full({4 << 20}, 1, DType::kU8, world.allocator()).bytes() + (1 << 20);
        unsigned char resident = 1;
        ASSERT_EQ(mincore(freed - reinterpret_cast<uintptr_t>(freed) % 4096, 4096, &resident), 0);
        EXPECT_EQ(resident & 1, 0);
      },
      options));
  EXPECT_EQ(kept.Clone().ToVector<int32_t>(), std::vector<int32_t>(100, 7));
}

TEST(Arena, TensorsFromAnEarlierWorldAreSafeInForkedRanks) {
  Tensor kept;
  EXPECT_OK(TryOnRanks(
      1, [&](World& world) { kept = Tensor::Iota({2, 4096}, DType::kI32, world.allocator()); },
      TestOptions()));
  EXPECT_OK(TryOnRanks(
      2,
      [&](World& world) {
        const Tensor row = kept.Slice(0, world.rank(), world.rank() + 1).Clone();
        EXPECT_OK(Barrier(world, world.ranks()));
        EXPECT_EQ(row.At({0, 0}).ToInteger(), 4096 * world.rank());
        kept = Tensor();
      },
      TestOptions(kProcesses)));
  EXPECT_EQ(kept.At({1, 5}).ToInteger(), 4101);
}

TEST(Arena, NeverHandsOutMemoryTwice) {
  RunOptions options = TestOptions();
  options.world.idle_pool_bytes = 20000;
  EXPECT_OK(TryOnRanks(
      1,
      [](World& world) {
        std::mt19937 random(world.size());
        std::vector<Tensor> live(50, Tensor::Empty({0}, DType::kU8));
        for (int round = 0; round < 5000; ++round) {
          const size_t slot = random() % live.size();
          const Tensor& old = live[slot];
          ASSERT_EQ(
              std::count(old.data<uint8_t>(), old.data<uint8_t>() + old.num_elements(), slot + 1),
              old.num_elements());
          live[slot] = Tensor::Full({static_cast<int64_t>(random() % (1 << random() % 16))},
                                    slot + 1, DType::kU8, world.allocator());
        }
      },
      options));
}

}  // namespace
}  // namespace dtensor::testing
