// The MPI backend: shared memory inside a host, and MPI's point-to-point messages between hosts.

#include <algorithm>
#include <thread>

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/mpi/crossing.h"
#include "dtensor/collectives/shm/shm_transport.h"

namespace dtensor::mpi {
namespace {

// What must exist before the shared-memory transport, which refers to it.
struct Connection {
  Connection(std::unique_ptr<MpiSession> opened, const shm::Seat& seat, const WorldOptions& options)
      : session(static_cast<Session*>(opened.release())),
        notices(*session, seat, options.timeout) {}

  const std::unique_ptr<Session> session;
  Notices notices;
};

class MpiTransport final : private Connection, public shm::ShmTransport {
 public:
  MpiTransport(std::unique_ptr<MpiSession> opened, const shm::Seat& seat,
               const WorldOptions& options)
      : Connection(std::move(opened), seat, options),
        ShmTransport(seat, options, seat.segment->size() < seat.world_size ? &notices : nullptr),
        has_one_host_(seat.segment->size() == seat.world_size),
        timeout_(options.timeout),
        round_bytes_(has_one_host_ ? 0 : RoundBytesFor(options.memory_budget)),
        crossings_{{*session, this->seat(), notices, timeout_},
                   {*session, this->seat(), notices, timeout_}},
        is_in_touch_(seat.world_size, seat.world_size <= Notices::kMostRanksAllInTouch) {}

  ~MpiTransport() override {
    seat().segment->Leave(seat().local_rank);
    int is_finalized = 0;
    MPI_Finalized(&is_finalized);
    const bool uses_mpi = !has_one_host_ && is_finalized == 0;
    if (uses_mpi && status().ok() && !SayGoodbye()) session->Abandon();
    if (status().ok()) return;
    if (uses_mpi) notices.ReportFailure();
    session->Abandon();
  }

  Backend backend() const override { return Backend::kMpi; }
  int64_t round_bytes() const override { return round_bytes_; }
  bool allows_background() const override { return has_one_host_ || session->allows_any_thread(); }

  std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) override {
    if (has_one_host_) return ShmTransport::Prepare(std::move(exchange));
    return std::make_shared<const Schedule>(std::move(exchange), rank(), local_ranks(),
                                            round_bytes_);
  }

  absl::Status Execute(const PreparedExchange& prepared, const BoundTensors& tensors) override {
    if (has_one_host_) return ShmTransport::Execute(prepared, tensors);
    const auto& schedule = static_cast<const Schedule&>(prepared);
    try {
      RunRounds(schedule, tensors);
    } catch (const Error& error) {
      return Fail(error.status(), schedule, tensors);
    } catch (const std::exception& error) {
      return Fail(absl::InternalError(error.what()), schedule, tensors);
    }
    bytes_received_.Add(schedule.bytes_received);
    cross_host_bytes_.Add(schedule.cross_host_bytes);
    return absl::OkStatus();
  }

  absl::Status Poison(const absl::Status& cause) override {
    absl::Status first = ShmTransport::Poison(cause);
    // Otherwise the world's own thread reports it, at the latest when the world ends.
    if (!has_one_host_ && (session->allows_any_thread() || std::this_thread::get_id() == thread_)) {
      notices.ReportFailure();
    }
    return first;
  }

  CommunicatorStats stats() const override {
    CommunicatorStats totals = ShmTransport::stats();
    totals.bytes_received += bytes_received_.value();
    totals.cross_host_bytes = cross_host_bytes_.value();
    totals.synchronizations += synchronizations_.value();
    return totals;
  }

 private:
  // Inside a phase, the next round crosses while this one is unpacked.
  void RunRounds(const Schedule& schedule, const BoundTensors& tensors) {
    const std::string& description = tensors.Describe(schedule.exchange());
    BeginCall(description);
    const std::deque<Round>& rounds = schedule.rounds;
    for (size_t index = 0; index < rounds.size(); ++index) {
      const Round& round = rounds[index];
      if (round.begins_phase) {
        for (const Round::Peer& peer : round.peers) is_in_touch_[peer.rank] = true;
        synchronizations_.Add(round.peers.empty() && round.inside.peers.empty() ? 0 : 1);
        crossings_[index % 2].Begin(round, description, tensors, allocator());
      }
      const auto staged = crossings_[index % 2].Finish();
      if (index + 1 < rounds.size() && !rounds[index + 1].begins_phase) {
        crossings_[(index + 1) % 2].Begin(rounds[index + 1], description, tensors, allocator());
      }
      OrThrow(RunPhase(round.inside, tensors, schedule.streams, staged));
    }
    notices.EndWait();
  }

  absl::Status Fail(const absl::Status& cause, const Schedule& schedule,
                    const BoundTensors& tensors) {
    absl::Status first = ShmTransport::Poison(
        WithContext(cause, absl::StrCat("rank ", rank(), ": ", schedule.exchange().description)));
    notices.ReportFailure();
    for (Crossing& crossing : crossings_) {
      if (crossing.Cancel()) continue;
      KeepForever(schedule.shared_from_this());
      for (const absl::Span<const Tensor> used : tensors.by_role) {
        KeepForever(std::make_shared<std::vector<Tensor>>(used.begin(), used.end()));
      }
    }
    return first;
  }

  // Tells the ranks that might still wait for this one, and waits for their next header, so that no
  // message is left under way. Returns whether they all said goodbye too.
  bool SayGoodbye() {
    static constexpr uint64_t kGoodbye = Header::kGoodbye;
    const auto headers = std::make_shared<std::deque<Header>>();
    Requests requests(*session, seat(), notices, timeout_);
    try {
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank() || !is_in_touch_[peer]) continue;
        requests.Post({peer, kHeaderTag, true}, &kGoodbye, sizeof(kGoodbye));
        requests.Post({peer, kHeaderTag, false}, &headers->emplace_back(), sizeof(Header));
      }
      if (requests.FinishQuietly()) {
        notices.Poll();
        return std::ranges::count(*headers, kGoodbye, &Header::fingerprint) == std::ssize(*headers);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's calls are all over.
    }
    if (!requests.Cancel()) KeepForever(headers);
    return false;
  }

  const bool has_one_host_;
  const std::chrono::milliseconds timeout_;
  const int64_t round_bytes_;
  const std::thread::id thread_ = std::this_thread::get_id();
  Crossing crossings_[2];
  std::vector<bool> is_in_touch_;
  Counter bytes_received_;
  Counter cross_host_bytes_;
  Counter synchronizations_;
};

[[maybe_unused]] const bool is_installed = [] {
  Backends::Linked().open_mpi = Session::Open;
  Backends::Linked().make_mpi = [](std::unique_ptr<MpiSession> session, const shm::Seat& seat,
                                   const WorldOptions& options) -> std::unique_ptr<Transport> {
    return std::make_unique<MpiTransport>(std::move(session), seat, options);
  };
  return true;
}();

}  // namespace
}  // namespace dtensor::mpi
