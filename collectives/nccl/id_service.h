#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/collectives/shm/seat.h"

namespace dtensor::nccl {

// How NCCL's id gets from rank 0 to the other hosts when there is no MPI: one rank of each asks for
// it over TCP. NCCL's own way, NCCL_COMM_ID, needs every host in rank 0's subnet, listens only on
// the address that rank 0 finds for its own name, and gives up after a minute.
struct IdService {
  // Returns once every other host has the id. An empty `address` means every interface.
  absl::Status Serve(std::string_view id, const std::string& address) const;
  absl::StatusOr<std::string> Fetch(size_t id_bytes) const;

  const shm::Seat& seat;
  // Rank 0's.
  std::string host;
  int port;
  // Only a request with the same is answered.
  uint64_t job;
  std::chrono::milliseconds timeout;
};

}  // namespace dtensor::nccl
