#pragma once

#include <memory>
#include <vector>

#include "dtensor/collectives/internal/shm/phase_runner.h"
#include "dtensor/collectives/internal/transport.h"
#include "dtensor/collectives/world.h"
#include "dtensor/tensor/internal/pool_allocator.h"

namespace dtensor::shm {

// Runs exchanges among the ranks of one segment, which may be processes or threads. The MPI backend
// extends it to other hosts.
class ShmTransport : public Transport {
 public:
  ShmTransport(Membership membership, const WorldOptions& options,
               OtherHosts* other_hosts = nullptr);
  ~ShmTransport() override;

  Backend backend() const override { return Backend::kShm; }
  int rank() const override { return membership_.world_rank(); }
  int size() const override { return membership_.world_size; }
  Allocator& allocator() override { return *arena_; }
  int compute_threads() const override { return runner_.threads(); }

  std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) override;
  absl::Status Execute(const PreparedExchange& prepared, const BoundTensors& tensors) override;
  std::unique_ptr<RepeatedCall> Repeat(const PreparedExchange& prepared) override;

  absl::Status Poison(const absl::Status& cause) override;
  absl::Status status() const override { return membership_.segment->status(); }
  CommunicatorStats stats() const override;
  absl::Status SetTimeout(std::chrono::milliseconds timeout) override;
  bool HasGone(int peer) override;

 protected:
  const Membership& membership() const { return membership_; }
  const std::vector<int>& local_ranks() const { return local_ranks_; }

  PhaseRunner& runner() { return runner_; }

  void BeginCall(std::string_view description);
  absl::Status RunPhase(const PhaseSchedule& phase, const BoundTensors& tensors, bool stream,
                        absl::Span<const std::byte* const> staged = {});
  absl::Status RunPhaseAgain(const PhaseSchedule& phase, const BoundTensors& tensors,
                             PhaseRunner::KeptLoops& kept,
                             absl::Span<const std::byte* const> staged = {});

 private:
  class Repeated;

  const Membership membership_;
  const std::vector<int> local_ranks_;
  const std::shared_ptr<PoolAllocator> arena_;
  PhaseRunner runner_;
  Counter bytes_received_;
  Counter bytes_piped_;
  Counter synchronizations_;
};

}  // namespace dtensor::shm
