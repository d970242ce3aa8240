#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// What the program that started this process has told it.
struct Launcher {
  enum class Kind : uint8_t { kNone, kDtensor, kTorchrun, kMpirun, kSlurm };
  using Environment = absl::FunctionRef<std::optional<std::string_view>(const char*)>;

  // Launchers nest, so the one that is usually innermost wins: dtensor launch, torchrun, mpirun,
  // and then srun.
  static absl::StatusOr<Launcher> Detect(Environment variable);

  // "dtensor launch", "torchrun", "mpirun" or "srun".
  std::string_view name() const;

  Kind kind = Kind::kNone;
  int rank = 0;
  int size = 1;
  // Under mpirun these two are left to MPI.
  int local_rank = 0;
  int local_size = 1;
  // Tells this job from all others. It is the same on every host.
  std::string job = {};
  // Tells this host's ranks from the others of the job, even on one machine.
  std::string host = {};
  // Where rank 0 runs, if that is known.
  std::string root_host = {};
  // Whether MPI can find the other ranks.
  bool starts_mpi = false;
};

// This process's environment. An empty variable counts as unset.
std::optional<std::string_view> EnvironmentVariable(const char* name);

}  // namespace dtensor

#pragma GCC visibility pop
