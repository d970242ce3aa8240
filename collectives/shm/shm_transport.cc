#include "dtensor/collectives/shm/shm_transport.h"

#include <atomic>

#include "dtensor/collectives/shm/arena.h"
#include "dtensor/collectives/shm/phase_runner.h"
#include "dtensor/tensor/status_util.h"

namespace dtensor::shm {
namespace {

// A result this large, with its sources, pushes itself out of a core's share of the cache anyway.
constexpr int64_t kSmallestStreamedResult = 8 << 20;

// One thread adds and any may read, so it needs no locked instruction.
class Counter {
 public:
  void Add(int64_t amount) { value_.store(value() + amount, std::memory_order_relaxed); }
  int64_t value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> value_ = 0;
};

class ShmTransport final : public Transport {
 public:
  ShmTransport(std::shared_ptr<Segment> segment, int rank, int cores, const WorldOptions& options)
      : segment_(std::move(segment)),
        rank_(rank),
        arena_(std::make_shared<PoolAllocator>(std::make_unique<Arena>(segment_, rank),
                                               options.idle_pool_bytes >= 0
                                                   ? options.idle_pool_bytes
                                                   : PhysicalMemoryBytes() / 4 / segment_->size())),
        runner_(*segment_, rank, *arena_, cores, options) {
    segment_->Join(rank_);
  }

  ~ShmTransport() override {
    segment_->Leave(rank_);
    // Its tensors may be inherited by forked ranks, which would all hand out the same free blocks.
    arena_->Retire();
  }

  std::string_view name() const override { return "shm"; }
  int rank() const override { return rank_; }
  int size() const override { return segment_->size(); }
  Allocator& allocator() override { return *arena_; }

  std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) override {
    return std::make_shared<const Schedule>(std::move(exchange), rank_);
  }

  absl::Status Execute(const PreparedExchange& prepared, const BoundTensors& tensors) override {
    const auto& schedule = static_cast<const Schedule&>(prepared);
    CopyText(schedule.exchange().description, absl::MakeSpan(segment_->state(rank_).call));
    for (const PhaseSchedule& phase : schedule.phases()) {
      DT_RETURN_IF_ERROR(
          runner_.Run(phase, tensors, schedule.bytes_written() >= kSmallestStreamedResult));
      bytes_received_.Add(runner_.counts().bytes_received);
      bytes_piped_.Add(runner_.counts().bytes_piped);
      synchronisations_.Add(phase.peers.empty() ? 0 : 1);
    }
    return absl::OkStatus();
  }

  absl::Status Poison(const absl::Status& cause) override {
    segment_->Poison(cause);
    return status();
  }

  absl::Status status() const override { return segment_->status(); }

  CommunicatorStats stats() const override {
    return {bytes_received_.value(), bytes_piped_.value(), synchronisations_.value(),
            arena_->high_water_bytes()};
  }

 private:
  const std::shared_ptr<Segment> segment_;
  const int rank_;
  const std::shared_ptr<PoolAllocator> arena_;
  PhaseRunner runner_;
  Counter bytes_received_;
  Counter bytes_piped_;
  Counter synchronisations_;
};

}  // namespace

std::unique_ptr<Transport> MakeTransport(std::shared_ptr<Segment> segment, int rank, int cores,
                                         const WorldOptions& options) {
  return std::make_unique<ShmTransport>(std::move(segment), rank, cores, options);
}

}  // namespace dtensor::shm
