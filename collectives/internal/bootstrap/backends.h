#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "dtensor/collectives/internal/bootstrap/meeting.h"
#include "dtensor/collectives/internal/host/membership.h"
#include "dtensor/collectives/internal/transport.h"
#include "dtensor/collectives/world.h"

// The backends. Those that need a vendor's library install themselves here if they are linked.
namespace dtensor {

// What a backend needs to connect one rank.
struct JoiningRank {
  Membership membership;
  // Null if the ranks have all met on this host.
  std::shared_ptr<Meeting> meeting = nullptr;
  // For nccl. By default it follows from the local rank.
  std::optional<int> gpu = std::nullopt;
};

struct Backends {
  // nccl divides `options.hosts` by the real ones.
  using Connect = absl::StatusOr<std::unique_ptr<Transport>> (*)(JoiningRank rank,
                                                                 WorldOptions& options);

  static Backends& Linked();

  Connect& operator[](Backend backend) { return connectors[static_cast<int>(backend)]; }

  // Without a handle it uses MPI_COMM_WORLD, and initialises MPI if nobody has.
  absl::StatusOr<std::shared_ptr<Meeting>> (*open_mpi)(std::optional<int> handle,
                                                       std::chrono::milliseconds timeout);
  // That of mpi takes only a meeting from `open_mpi`.
  Connect connectors[4];
};

// Refuses a backend that isn't linked. It doesn't touch the GPU, so a fork may follow.
absl::Status CheckLinked(Backend backend);

absl::Status CheckOptions(const WorldOptions& options, int world_size);

// Ranks share a host if they do in `declared`, and have the same entry in `real`.
Hosts DivideHosts(const Hosts& declared, absl::Span<const uint64_t> real);

}  // namespace dtensor
