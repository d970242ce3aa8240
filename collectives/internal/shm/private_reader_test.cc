// Tensors outside the arena, which the kernel copies once where it may.

#include "dtensor/collectives/internal/shm/private_reader.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "dtensor/collectives/collectives.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

constexpr int64_t kRowsOfEach = 200, kRowLength = 101;

Tensor Numbered(int rank, int round) {
  return Tensor::Full({kRowsOfEach, kRowLength}, 10 * round + rank, DType::kI32);
}

// Collective, for two ranks. The system's own answer.
bool MayReadPeer(World& world) {
  int64_t word = 0;
  const std::vector<int64_t> own = {getpid(), reinterpret_cast<intptr_t>(&word)};
  const Tensor all = OrThrow(AllGather(world, world.ranks(), Tensor::FromVector({1, 2}, own)));
  const auto of_peer = [&](int column) { return all.At({1 - world.rank(), column}).ToInteger(); };
  int64_t copy = 0;
  const iovec local{&copy, sizeof(copy)};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const iovec remote{reinterpret_cast<void*>(of_peer(1)), sizeof(copy)};
  const bool is_read =
      process_vm_readv(static_cast<pid_t>(of_peer(0)), &local, 1, &remote, 1, 0) > 0;
  EXPECT_OK(Barrier(world, world.ranks()));
  return is_read;
}

int64_t BufferedByGathering(World& world, const Tensor& own, int dim = 0) {
  const int64_t before = world.stats().bytes_piped;
  const Tensor joined = OrThrow(AllGather(world, world.ranks(), own, dim));
  for (int rank = 0; rank < 2; ++rank) {
    const int64_t size = own.size(dim);
    EXPECT_EQ(joined.Slice(dim, rank * size, (rank + 1) * size).ToVector<int32_t>(),
              own.ToVector<int32_t>());
  }
  return world.stats().bytes_piped - before;
}

// The kernel's copy is for ranks that share a core.
class CrowdedRanks : public ::testing::Test {
 protected:
  CrowdedRanks() {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    EXPECT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  }
  ~CrowdedRanks() override { sched_setaffinity(0, sizeof(allowed_), &allowed_); }

 private:
  const cpu_set_t allowed_ = CoreShare::Allowed();
};

TEST_F(CrowdedRanks, TheKernelTakesOnlyLongContiguousCopies) {
  for (const bool is_enabled : {true, false}) {
    RunOptions options = TestOptions();
    options.world.reads_private_memory = is_enabled;
    OnRanks(
        2,
        [&](World& world) {
          const bool is_direct = MayReadPeer(world) && is_enabled;
          const Tensor own = Tensor::Iota({kRowsOfEach, kRowLength}, DType::kI32);
          EXPECT_EQ(BufferedByGathering(world, own), own.num_bytes()) << "it has yet to try";
          EXPECT_EQ(BufferedByGathering(world, own), is_direct ? 0 : own.num_bytes());
          EXPECT_EQ(BufferedByGathering(world, own, 1), own.num_bytes());
          EXPECT_EQ(BufferedByGathering(world, own.Slice(0, 0, 1)), kRowLength * 4);
          const Tensor strided = own.Transpose(0, 1).Clone().Transpose(0, 1);
          EXPECT_EQ(BufferedByGathering(world, world.rank() == 0 ? strided : own),
                    is_direct && world.rank() == 0 ? 0 : own.num_bytes());
          const Tensor sum = OrThrow(AllReduce(world, world.ranks(), own));
          EXPECT_EQ(sum.At({kRowsOfEach - 1, 0}).ToInteger(), 2 * (kRowsOfEach - 1) * kRowLength);
        },
        options);
  }
}

TEST(PrivateReader, LargeCallsArriveWholeThroughRings) {
  const auto body = [](World& world) {
    // No row is whole cache lines.
    const Tensor own = Tensor::Iota({1049, 1003}, DType::kI32);
    for (const int dim : {0, 0, 1}) BufferedByGathering(world, own, dim);
    const Tensor twice = OrThrow(AllGather(world, world.ranks(), own));
    const Tensor sum = OrThrow(AllReduce(world, world.ranks(), twice.Clone()));
    std::vector<int32_t> values = twice.ToVector<int32_t>();
    for (int32_t& value : absl::MakeSpan(values)) value *= 2;
    EXPECT_TRUE(sum.ToVector<int32_t>() == values);
  };
  // A step through a smaller ring is too short for a string copy or for streaming.
  RunOptions options = TestOptions();
  options.world.pipe_bytes = 32 << 10;
  OnRanks(2, body, options);
}

TEST_F(CrowdedRanks, UseRingsWhereTheSystemRefuses) {
  const auto body = [](World& world) {
    // Root may read any process.
    constexpr uid_t kNobody = 65534;
    const bool is_root = geteuid() == 0 && setuid(kNobody) != 0;
    prctl(PR_SET_DUMPABLE, 0);
    const bool may_read = MayReadPeer(world);
    EXPECT_TRUE(is_root || !may_read);
    const Tensor own = Tensor::Iota({kRowsOfEach, kRowLength}, DType::kI32);
    BufferedByGathering(world, own);
    EXPECT_EQ(BufferedByGathering(world, own), may_read ? 0 : own.num_bytes());
  };
  EXPECT_OK(TryOnRanks(2, body, TestOptions(RunOptions::Mode::kProcesses)));
}

TEST(PrivateReader, OffersNoMemoryThatTheKernelCannotRead) {
  const Membership membership{OrThrow(Segment::Create(1)), 0, 1, {1, 1}};
  membership.segment->Join(0);
  const shm::PrivateReader reader(membership, /*is_enabled=*/true);
  constexpr size_t kBytes = 4096;
  void* page = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(page, MAP_FAILED);
  EXPECT_FALSE(reader.MayOffer(static_cast<std::byte*>(page)));

  ASSERT_EQ(mprotect(page, kBytes, PROT_READ), 0);
  char copy = 0;
  const iovec local{&copy, 1}, remote{page, 1};
  EXPECT_EQ(reader.MayOffer(static_cast<std::byte*>(page)),
            process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1);
  munmap(page, kBytes);
}

TEST_F(CrowdedRanks, AKillAtAnyMomentGivesAnErrorAndNeverAWrongValue) {
  for (int seed = 0; seed < 20; seed += kSweepStride) {
    const auto delay = std::chrono::microseconds(2000 + std::mt19937(seed)() % 5000);
    const auto body = [&](World& world) {
      if (world.rank() == 1) {
        std::thread([delay] {
          std::this_thread::sleep_for(delay);
          kill(getpid(), SIGKILL);
        }).detach();
      }
      for (int round = 0;; ++round) {
        const absl::StatusOr<Tensor> joined =
            AllGather(world, world.ranks(), Numbered(world.rank(), round));
        if (!joined.ok()) {
          EXPECT_TRUE(FailsWith(joined, "rank 1 died"));
          return;
        }
        for (int rank = 0; rank < 3; ++rank) {
          ASSERT_EQ(
              joined->Slice(0, rank * kRowsOfEach, (rank + 1) * kRowsOfEach).ToVector<int32_t>(),
              Numbered(rank, round).ToVector<int32_t>());
        }
      }
    };
    EXPECT_TRUE(
        FailsWith(TryOnRanks(3, body, TestOptions(RunOptions::Mode::kProcesses)), "rank 1 died"))
        << "seed " << seed;
  }
}

}  // namespace
}  // namespace dtensor::testing
