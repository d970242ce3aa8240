#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/collectives/internal/host/membership.h"

namespace dtensor {

// How unrelated processes of one host come to share a segment. Local rank 0 makes it, and passes
// its file over a Unix socket in the abstract namespace, which leaves nothing behind. The socket is
// named after the user and the job, and both ends ask the kernel who the other is.
struct Rendezvous {
  // Returns once all have come, or with the cause, on every rank that did come.
  absl::StatusOr<Membership> Meet() const;

  // Without its leading NUL.
  std::string SocketName() const;

  // The same on the ranks that are to meet, and on no others.
  uint64_t job;
  int world_rank;
  int world_size;
  int local_rank;
  int local_size;
  // A hash of what the ranks must agree on.
  uint64_t settings;
  std::chrono::milliseconds timeout;
  int64_t arena_bytes = 0;
};

absl::Status DifferentSettingsError(int rank, int other);

}  // namespace dtensor
