// Runs a test program's ranks on MPI. Started under mpirun, every process runs every test, and each
// world adopts a communicator of the first few.

#include <mpi.h>

#include <thread>

#include "dtensor/collectives/join.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

// A blocking call would take the cores from the ranks that work.
void AwaitEveryProcess() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int is_done = 0; MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), is_done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

absl::Status RunMember(MPI_Comm members, const RankBody& body, const RunOptions& options) {
  const auto joined = JoinWorld({.backend = Backend::kMpi,
                                 .world = options.world,
                                 .mpi_communicator = MPI_Comm_c2f(members),
                                 .announce = false});
  if (!joined.ok()) return joined.status();
  World& world = **joined;
  SCOPED_TRACE(world.ToString());
  try {
    body(world);
  } catch (const Error& error) {
    return world.Poison(error.status());
  } catch (const std::exception& error) {
    return world.Poison(absl::UnknownError(error.what()));
  }
  return world.Synchronize();
}

// The failure of the lowest rank that has one.
absl::Status Share(const absl::Status& own, int rank, int size) {
  int first = own.ok() ? size : rank;
  MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (first == size) return absl::OkStatus();
  char text[4096] = {static_cast<char>(own.code())};
  own.message().copy(text + 1, sizeof(text) - 2);
  MPI_Bcast(text, sizeof(text), MPI_CHAR, first, MPI_COMM_WORLD);
  return absl::Status(static_cast<absl::StatusCode>(text[0]), text + 1);
}

absl::Status Run(int count, const RankBody& body, const RunOptions& options) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (count > size) return absl::FailedPreconditionError("start this test with more ranks");
  MPI_Comm members = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < count ? 0 : MPI_UNDEFINED, rank, &members);
  absl::Status status;
  if (members != MPI_COMM_NULL) {
    status = RunMember(members, body, options);
    MPI_Comm_free(&members);
  }
  AwaitEveryProcess();
  return Share(status, rank, size);
}

class UnderMpirun : public ::testing::Environment {
  void SetUp() override {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    TestBackend::Current() = {.backend = Backend::kMpi,
                              .sweep_stride = kSweepStride == 1 ? 3 : 23,
                              .run = Run,
                              .ways = OnSeveralHosts};
  }
  void TearDown() override { MPI_Finalize(); }
};

[[maybe_unused]] const auto* const kEnvironment =
    ::testing::AddGlobalTestEnvironment(new UnderMpirun);

}  // namespace
}  // namespace dtensor::testing
