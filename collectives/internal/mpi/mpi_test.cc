// What only the MPI backend does. It runs on three processes.

#include <mpi.h>

#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/join.h"
#include "dtensor/tensor/internal/pool_allocator.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

WorldOptions WithHostsOf(int ranks) { return {.hosts = *Hosts::WithRanksPerHost(ranks)}; }

TEST(Mpi, AdoptsACommunicatorAndLeavesItsMessagesAlone) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm reversed = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &request);
  {
    const auto world = OrThrow(JoinWorld({.backend = Backend::kMpi,
                                          .world = WithHostsOf(2),
                                          .mpi_communicator = MPI_Comm_c2f(reversed)}));
    EXPECT_EQ(world->ToString(),
              "rank " + std::to_string(2 - rank) + " of 3 on 2 hosts, with mpi on cpu");
    EXPECT_EQ(OrThrow(AllGather(*world, world->ranks(), Tensor::Full({1}, rank, DType::kE4M3)))
                  .ToVector<int32_t>(),
              (std::vector<int32_t>{2, 1, 0}));
    // Only what comes from the other host goes through MPI, and only to one rank of each.
    EXPECT_EQ(world->stats().cross_host_bytes, (std::array{1, 0, 2}[world->rank()]));
  }
  MPI_Send(&rank, 1, MPI_INT, 2 - rank, 0, reversed);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(received, rank);
  EXPECT_EQ(MPI_Comm_free(&reversed), MPI_SUCCESS);
}

TEST(Mpi, RefusesWhatCannotBeAWorld) {
  EXPECT_TRUE(FailsWith(
      JoinWorld({.backend = Backend::kMpi, .mpi_communicator = MPI_Comm_c2f(MPI_COMM_NULL)}),
      "is null"));
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  EXPECT_TRUE(FailsWith(
      JoinWorld({.backend = Backend::kMpi, .world = {.memory_budget = 4096 << (rank / 2)}}),
      "rank 0 and rank 2 differ in their backend or their WorldOptions"));
}

TEST(Mpi, OneMessageMayBeOver2GiB) {
  if (kSweepStride != 1 || PhysicalMemoryBytes() < int64_t{8} << 30) GTEST_SKIP() << "too large";
  RunOptions options{.world = WithHostsOf(1)};
  options.world.memory_budget = int64_t{64} << 30;  // So that it takes one round.
  OnRanks(
      2,
      [](World& world) {
        constexpr int64_t kCount = (int64_t{1} << 28) + 12345;
        const Tensor tensor = Tensor::Empty({kCount}, DType::kI64);
        auto* values = tensor.data<int64_t>();
        for (int64_t i = 0; i < kCount && world.rank() == 0; ++i) values[i] = i;
        ASSERT_OK(Broadcast(world, world.ranks(), tensor, 0));
        int64_t wrong = 0;
        for (int64_t i = 0; i < kCount; ++i) wrong += values[i] != i ? 1 : 0;
        EXPECT_EQ(wrong, 0);
        // Contiguous data needs no staging.
        EXPECT_EQ(world.stats().arena_high_water_bytes, 0);
      },
      options);
}

}  // namespace
}  // namespace dtensor::testing
