#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/collectives/shm/seat.h"
#include "dtensor/collectives/transport.h"
#include "dtensor/collectives/world.h"

// The backends that need a vendor's library. Each installs itself here if it is linked.
namespace dtensor {

// One world's private copy of an MPI communicator.
class MpiSession {
 public:
  virtual ~MpiSession() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Every rank's `own`, joined in order. They all have the same size.
  virtual absl::StatusOr<std::string> AllGather(std::string_view own) = 0;
  // Says that the world has failed, after which MPI must not wait for other ranks.
  virtual void Abandon() = 0;
};

struct NcclMember {
  shm::Seat seat;
  // By default it follows from the local rank.
  std::optional<int> gpu = std::nullopt;
  // With several hosts, one of these says how they meet: through MPI, or at a port of rank 0.
  std::unique_ptr<MpiSession> mpi = nullptr;
  std::string root_host = {};
  int root_port = 0;
  // Where rank 0 listens: if empty, on every interface.
  std::string listen_address = {};
  // A hash of the job's id and settings.
  uint64_t job = 0;
};

struct Backends {
  static Backends& Linked();

  // Without a handle it uses MPI_COMM_WORLD, and initialises MPI if nobody has.
  absl::StatusOr<std::unique_ptr<MpiSession>> (*open_mpi)(std::optional<int> handle,
                                                          std::chrono::milliseconds timeout);
  std::unique_ptr<Transport> (*make_mpi)(std::unique_ptr<MpiSession> session, const shm::Seat& seat,
                                         const WorldOptions& options);
  // Divides `options.hosts` by the real ones.
  absl::StatusOr<std::unique_ptr<Transport>> (*make_nccl)(NcclMember member, WorldOptions& options);
};

// Refuses a backend that isn't linked. It doesn't touch the GPU, so a fork may follow.
absl::Status CheckLinked(Backend backend);

absl::Status CheckOptions(const WorldOptions& options, int world_size);

// Ranks share a host if they do in `declared`, and have the same entry in `real`.
Hosts DivideHosts(const Hosts& declared, absl::Span<const uint64_t> real);

}  // namespace dtensor
