#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "dtensor/collectives/store.h"
#include "dtensor/collectives/world.h"

#pragma GCC visibility push(default)

namespace dtensor {

struct JoinOptions {
  // By default that of DTENSOR_BACKEND. Without it: nccl if there is a GPU, else mpi if the
  // launcher starts MPI, else ucx on several hosts, and else shm.
  std::optional<Backend> backend = std::nullopt;
  // DTENSOR_TIMEOUT, like "90s", replaces its timeout.
  WorldOptions world = {};
  // For nccl. By default the local rank's, or the only one that this process sees.
  std::optional<int> gpu = std::nullopt;
  // Makes a world of the ranks of the caller's communicator, given as MPI_Comm_c2f(communicator).
  // The world works on a duplicate, and must end before MPI is finalised. Unless MPI has
  // MPI_THREAD_MULTIPLE, asynchronous calls on mpi run at once, on the caller's thread.
  std::optional<int> mpi_communicator = std::nullopt;
  // Prints the launcher, the backend and the device on standard error.
  bool announce = true;
};

// Joins the ranks that were started with this process by dtensor launch, mpirun, torchrun or srun.
// With no launcher, it makes a world of one. Every rank calls it, with the same options but `gpu`.
// With every backend but shm, a world's destructor waits for other ranks to end theirs, up to the
// timeout.
absl::StatusOr<std::unique_ptr<World>> JoinWorld(const JoinOptions& options = {});

// The same with no launcher: `size` processes or threads meet at `store`, each with its own `rank`
// and its own Store object. The store is not used after the call, and may be used for the next.
absl::StatusOr<std::unique_ptr<World>> JoinWorld(int rank, int size, Store& store,
                                                 const JoinOptions& options = {});

}  // namespace dtensor

#pragma GCC visibility pop
