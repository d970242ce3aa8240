#include "dtensor/collectives/internal/bootstrap/backends.h"

#include <map>

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/shm/shm_transport.h"

namespace dtensor {

Backends& Backends::Linked() {
  static constinit Backends linked = {
      .connectors = {[](JoiningRank rank,
                        WorldOptions& options) -> absl::StatusOr<std::unique_ptr<Transport>> {
        return std::make_unique<shm::ShmTransport>(std::move(rank.membership), options);
      }}};
  return linked;
}

absl::Status CheckLinked(Backend backend) {
  if (Backends::Linked()[backend] != nullptr) return absl::OkStatus();
  return Invalid(
      "this build has no backend ", ToString(backend),
      backend == Backend::kNccl
          ? "; build where the CUDA toolkit and NCCL are installed, or use shm, ucx or mpi"
          : "; link it with the whole library");
}

absl::Status CheckOptions(const WorldOptions& options, int world_size) {
  if (options.timeout.count() <= 0) return Invalid("the timeout must be more than 0");
  if (options.overlap_bytes < 0) return Invalid("overlap_bytes must not be negative");
  if (!options.hosts.Covers(world_size - 1)) {
    return Invalid("the list of hosts must have one for each of the ", world_size, " ranks");
  }
  return absl::OkStatus();
}

Hosts DivideHosts(const Hosts& declared, absl::Span<const uint64_t> real) {
  std::map<std::pair<int, uint64_t>, int> numbers;
  std::vector<int> list;
  for (int rank = 0; rank < std::ssize(real); ++rank) {
    const int next = static_cast<int>(numbers.size());
    list.push_back(numbers.try_emplace({declared.HostOf(rank), real[rank]}, next).first->second);
  }
  return numbers.size() == 1 ? Hosts() : *Hosts::FromList(list);
}

}  // namespace dtensor
