#include "dtensor/collectives/internal/shm/shm_transport.h"

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/pairing.h"
#include "dtensor/collectives/internal/shm/arena.h"

namespace dtensor::shm {
namespace {

struct Schedule final : PreparedExchange {
  using PreparedExchange::PreparedExchange;

  std::vector<PhaseSchedule> phases;
  bool streams = false;
  int64_t bytes_received = 0;
};

}  // namespace

ShmTransport::ShmTransport(Membership membership, const WorldOptions& options,
                           OtherHosts* other_hosts)
    : membership_(std::move(membership)),
      local_ranks_(membership_.segment->LocalRanks(membership_.world_size)),
      arena_(std::make_shared<PoolAllocator>(
          std::make_unique<Arena>(membership_.segment, membership_.local_rank),
          options.idle_pool_bytes >= 0 ? options.idle_pool_bytes
                                       : PhysicalMemoryBytes() / 4 / membership_.segment->size())),
      runner_(membership_, *arena_, options, other_hosts) {
  membership_.segment->state(membership_.local_rank).timeout = options.timeout;
  membership_.segment->Join(membership_.local_rank);
}

ShmTransport::~ShmTransport() {
  membership_.segment->Leave(membership_.local_rank);
  // Its tensors may be inherited by forked ranks, which would all hand out the same free blocks.
  arena_->Retire();
}

std::shared_ptr<const PreparedExchange> ShmTransport::Prepare(Exchange exchange) {
  auto schedule = std::make_shared<Schedule>(std::move(exchange));
  const Exchange& kept = schedule->exchange();
  for (const Exchange::Phase& phase : kept.phases) {
    schedule->phases.push_back(PhaseSchedule::Of(kept, phase, rank(), local_ranks_,
                                                 FingerprintsByPeer(kept, phase, rank())));
  }
  schedule->streams = ShouldStream(kept);
  schedule->bytes_received = kept.BytesReceived(rank(), [](int) { return true; });
  return schedule;
}

[[gnu::flatten]] absl::Status ShmTransport::Execute(const PreparedExchange& prepared,
                                                    const BoundTensors& tensors) {
  const auto& schedule = static_cast<const Schedule&>(prepared);
  BeginCall(tensors.Describe(schedule.exchange()));
  for (const PhaseSchedule& phase : schedule.phases) {
    DT_RETURN_IF_ERROR(RunPhase(phase, tensors, schedule.streams));
    synchronizations_.Add(phase.peers.empty() ? 0 : 1);
  }
  bytes_received_.Add(schedule.bytes_received);
  return absl::OkStatus();
}

class ShmTransport::Repeated final : public RepeatedCall {
 public:
  Repeated(ShmTransport& transport, const Schedule& schedule)
      : transport_(transport), schedule_(schedule) {
    loops_.Reserve(schedule.phases[0]);
  }

  absl::Status Execute(const BoundTensors& tensors) override {
    const PhaseSchedule& phase = schedule_.phases[0];
    DT_RETURN_IF_ERROR(transport_.membership_.segment->status());
    transport_.BeginCall(tensors.Describe(schedule_.exchange()));
    DT_RETURN_IF_ERROR(transport_.RunPhaseAgain(phase, tensors, loops_));
    transport_.synchronizations_.Add(phase.peers.empty() ? 0 : 1);
    transport_.bytes_received_.Add(schedule_.bytes_received);
    return absl::OkStatus();
  }

  void ForgetAddresses() override {
    loops_.local.clear();
    for (PhaseRunner::KeptLoops::Remote& remote : loops_.remote) remote.descriptors.clear();
  }

 private:
  ShmTransport& transport_;
  const Schedule& schedule_;
  PhaseRunner::KeptLoops loops_;
};

std::unique_ptr<RepeatedCall> ShmTransport::Repeat(const PreparedExchange& prepared) {
  const auto& schedule = static_cast<const Schedule&>(prepared);
  if (schedule.phases.size() != 1 || !schedule.phases[0].is_short ||
      !schedule.exchange().scratch.empty())
    return nullptr;
  return std::make_unique<Repeated>(*this, schedule);
}

void ShmTransport::BeginCall(std::string_view description) {
  CopyText(description, absl::MakeSpan(membership_.segment->state(membership_.local_rank).call));
}

absl::Status ShmTransport::RunPhase(const PhaseSchedule& phase, const BoundTensors& tensors,
                                    bool stream, absl::Span<const std::byte* const> staged) {
  DT_RETURN_IF_ERROR(runner_.Run(phase, tensors, stream, staged));
  bytes_piped_.Add(runner_.bytes_piped());
  return absl::OkStatus();
}

absl::Status ShmTransport::RunPhaseAgain(const PhaseSchedule& phase, const BoundTensors& tensors,
                                         PhaseRunner::KeptLoops& kept,
                                         absl::Span<const std::byte* const> staged) {
  DT_RETURN_IF_ERROR(runner_.RunAgain(phase, tensors, kept, staged));
  bytes_piped_.Add(runner_.bytes_piped());
  return absl::OkStatus();
}

absl::Status ShmTransport::Poison(const absl::Status& cause) {
  membership_.segment->Poison(cause);
  return status();
}

absl::Status ShmTransport::SetTimeout(std::chrono::milliseconds timeout) {
  membership_.segment->state(membership_.local_rank).timeout = timeout;
  return absl::OkStatus();
}

bool ShmTransport::HasGone(int peer) {
  const int local = local_ranks_[peer];
  return local >= 0 && (membership_.segment->HasLeft(local) || membership_.segment->HasDied(local));
}

CommunicatorStats ShmTransport::stats() const {
  return {.bytes_received = bytes_received_.value(),
          .bytes_piped = bytes_piped_.value(),
          .synchronizations = synchronizations_.value(),
          .arena_high_water_bytes = arena_->high_water_bytes()};
}

}  // namespace dtensor::shm
