// The mpi and ucx backends: shared memory inside a host, and point-to-point messages between hosts.

#include <algorithm>
#include <thread>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/call_tensors.h"
#include "dtensor/collectives/internal/network/remote_transfers.h"
#include "dtensor/collectives/internal/shm/shm_transport.h"

namespace dtensor::network {
namespace {

// A rank that has failed tells the others so as it leaves, and its host's ranks may leave first.
constexpr std::chrono::milliseconds kLongestWaitForCause(100);

// A look for other ranks' failures costs a system call.
constexpr std::chrono::milliseconds kLookInterval = kLinger / 2;

// A round this small is still in the cache when it is unpacked, and its messages are still long.
constexpr int64_t kRoundBytesPerRank = 1 << 20;

// Each round has a slice of every tensor that shares its phase.
constexpr int64_t kMostRoundsOfABatch = 8;

// What must exist before the shared-memory transport, which refers to it.
struct Connection {
  Connection(std::unique_ptr<Network> opened, const Membership& membership)
      : network(std::move(opened)), status_messages(*network, membership) {}

  const std::unique_ptr<Network> network;
  StatusMessages status_messages;
};

class NetworkTransport final : private Connection, public shm::ShmTransport {
 public:
  NetworkTransport(std::unique_ptr<Network> opened, const Membership& membership,
                   const WorldOptions& options)
      : Connection(std::move(opened), membership),
        ShmTransport(
            membership, options,
            membership.segment->size() < membership.world_size ? &status_messages : nullptr),
        has_one_host_(membership.segment->size() == membership.world_size),
        round_bytes_(has_one_host_ ? 0
                                   : std::min(RoundBytesFor(options.memory_budget),
                                              kMostRoundsOfABatch * size() * kRoundBytesPerRank)),
        transfers_{{*network, this->membership(), status_messages, link_speed_, runner()},
                   {*network, this->membership(), status_messages, link_speed_, runner()}},
        is_in_touch_(membership.world_size, membership.world_size <= kMostRanksAllInTouch) {}

  ~NetworkTransport() override {
    membership().segment->Leave(membership().local_rank);
    const bool uses_network = !has_one_host_ && network->is_usable();
    if (uses_network && status().ok() && !SayGoodbye()) network->Abandon();
    if (status().ok()) return;
    if (uses_network) status_messages.ReportFailure();
    network->Abandon();
  }

  Backend backend() const override { return network->backend(); }
  int64_t round_bytes() const override { return round_bytes_; }
  bool allows_background() const override { return has_one_host_ || network->allows_any_thread(); }

  std::shared_ptr<const PreparedExchange> Prepare(Exchange exchange) override {
    if (has_one_host_) return ShmTransport::Prepare(std::move(exchange));
    const int64_t most = std::min(round_bytes_, size() * kRoundBytesPerRank);
    return std::make_shared<const Schedule>(std::move(exchange), rank(), local_ranks(), most);
  }

  [[gnu::flatten]] absl::Status Execute(const PreparedExchange& prepared,
                                        const BoundTensors& tensors) override {
    if (has_one_host_) return ShmTransport::Execute(prepared, tensors);
    const auto& schedule = static_cast<const Schedule&>(prepared);
    return RunCall(schedule, tensors, [&] { RunRounds(schedule, tensors); });
  }

  std::unique_ptr<RepeatedCall> Repeat(const PreparedExchange& prepared) override {
    if (has_one_host_) return ShmTransport::Repeat(prepared);
    const auto& schedule = static_cast<const Schedule&>(prepared);
    return schedule.is_short ? std::make_unique<Repeated>(*this, schedule) : nullptr;
  }

  absl::Status Poison(const absl::Status& cause) override {
    absl::Status first = ShmTransport::Poison(cause);
    // Otherwise the world's own thread reports it, at the latest when the world ends.
    if (!has_one_host_ && (network->allows_any_thread() || std::this_thread::get_id() == thread_)) {
      status_messages.ReportFailure();
    }
    return first;
  }

  bool HasGone(int peer) override {
    if (local_ranks()[peer] >= 0 || !network->allows_any_thread())
      return ShmTransport::HasGone(peer);
    std::vector<Network::Ended> none;
    network->Poll({}, none);
    return std::ranges::count(network->LostPeers(), peer) > 0;
  }

  CommunicatorStats stats() const override {
    CommunicatorStats totals = ShmTransport::stats();
    totals.bytes_received += bytes_received_.value();
    totals.cross_host_bytes = cross_host_bytes_.value();
    totals.synchronizations += synchronizations_.value();
    return totals;
  }

 private:
  class Repeated final : public RepeatedCall {
   public:
    Repeated(NetworkTransport& transport, const Schedule& schedule)
        : transport_(transport), schedule_(schedule) {}

    [[gnu::flatten]] absl::Status Execute(const BoundTensors& given) override {
      DT_RETURN_IF_ERROR(transport_.status());
      BoundTensors tensors = given;
      return transport_.RunCall(schedule_, given, [&] {
        if (rounds_.empty()) SetUp(tensors);
        tensors.by_role[Exchange::SlotId::kScratch] = scratch_;
        const std::string& description = tensors.Describe(schedule_.exchange());
        for (KeptRound& kept : rounds_) {
          const Round& round = *kept.round;
          transport_.CountPhase(round);
          if (!round.peers.empty())
            transport_.transfers_[0].RunAgain(round, description, tensors, kept.remote);
          OrThrow(transport_.RunPhaseAgain(round.inside, tensors, kept.inside, kept.remote.staged));
        }
      });
    }

    void ForgetAddresses() override { rounds_.clear(); }

   private:
    struct KeptRound {
      const Round* round;
      RemoteTransfers::Kept remote;
      shm::PhaseRunner::KeptLoops inside = {};
    };

    [[gnu::noinline]] void SetUp(BoundTensors tensors) {
      Allocator& arena = transport_.allocator();
      if (const auto& slots = schedule_.exchange().scratch; !slots.empty()) {
        Storage& shared = transport_.short_scratch_;
        if (!shared) shared = OrThrow(arena.Allocate(Schedule::kMostShortScratchBytes));
        scratch_ = MakeScratch(slots, arena, shared);
      }
      tensors.by_role[Exchange::SlotId::kScratch] = scratch_;
      for (const Round& round : schedule_.rounds)
        rounds_.push_back({&round, transport_.transfers_[0].SetUp(round, tensors, arena)});
    }

    NetworkTransport& transport_;
    const Schedule& schedule_;
    std::vector<KeptRound> rounds_;
    absl::InlinedVector<Tensor, 2> scratch_;
  };

  template <typename RunPhases>
  absl::Status RunCall(const Schedule& schedule, const BoundTensors& tensors,
                       RunPhases run_phases) {
    try {
      BeginCall(tensors.Describe(schedule.exchange()));
      // A send to a rank that has failed and gone would break the connection before its cause is
      // read.
      if (next_look_.has_passed()) {
        next_look_ = Deadline(kLookInterval);
        status_messages.Poll();
        OrThrow(status());
      }
      run_phases();
      status_messages.EndWait();
    } catch (const Error& error) {
      return Fail(error.status(), schedule, tensors);
    } catch (const std::exception& error) {
      return Fail(absl::InternalError(error.what()), schedule, tensors);
    }
    bytes_received_.Add(schedule.bytes_received);
    cross_host_bytes_.Add(schedule.cross_host_bytes);
    return absl::OkStatus();
  }

  void CountPhase(const Round& first) {
    for (const Round::Peer& peer : first.peers) is_in_touch_[peer.rank] = true;
    synchronizations_.Add(first.peers.empty() && first.inside.peers.empty() ? 0 : 1);
  }

  // Inside a phase, the next round follows this one with no gap, and crosses while it is unpacked.
  void RunRounds(const Schedule& schedule, const BoundTensors& tensors) {
    const std::string& description = tensors.Describe(schedule.exchange());
    const std::deque<Round>& rounds = schedule.rounds;
    for (size_t index = 0; index < rounds.size(); ++index) {
      const Round& round = rounds[index];
      if (round.begins_phase) {
        CountPhase(round);
        transfers_[index % 2].Begin(round, description, tensors, allocator(), nullptr);
      }
      const auto begin_next = [&] {
        if (index + 1 < rounds.size() && !rounds[index + 1].begins_phase)
          transfers_[(index + 1) % 2].Begin(rounds[index + 1], description, tensors, allocator(),
                                            &transfers_[index % 2]);
      };
      const auto staged = transfers_[index % 2].Finish(begin_next);
      OrThrow(RunPhase(round.inside, tensors, schedule.streams, staged));
    }
  }

  [[gnu::noinline, gnu::cold]] absl::Status Fail(const absl::Status& cause,
                                                 const Schedule& schedule,
                                                 const BoundTensors& tensors) {
    ExplainLostPeers();
    absl::Status first = ShmTransport::Poison(
        WithContext(cause, absl::StrCat("rank ", rank(), ": ", schedule.exchange().description)));
    status_messages.ReportFailure();
    for (RemoteTransfers& transfers : transfers_) {
      if (transfers.Cancel()) continue;
      KeepForever(schedule.shared_from_this());
      for (const absl::Span<const Tensor> used : tensors.by_role) {
        KeepForever(std::make_shared<std::vector<Tensor>>(used.begin(), used.end()));
      }
    }
    return first;
  }

  // A connection breaks when its rank dies, but also when that rank has failed, or has lost
  // another.
  void ExplainLostPeers() {
    const std::vector<int> lost = network->LostPeers();
    if (lost.empty()) return;
    for (Deadline deadline(kLongestWaitForCause); status().ok() && deadline.Nap();)
      status_messages.Poll();
    Segment& segment = *membership().segment;
    segment.Poison(DeathError(lost.front(), shm::CallOf(segment, membership().local_rank)));
  }

  // Tells the ranks that might still wait for this one, and waits for their next header, so that no
  // message is left under way. Returns whether they all said goodbye too.
  bool SayGoodbye() {
    static constexpr uint64_t kGoodbye = Header::kGoodbye;
    const auto headers = std::make_shared<std::deque<Header>>();
    Requests requests(*network, membership(), status_messages);
    try {
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank() || !is_in_touch_[peer]) continue;
        requests.Post({peer, kHeaderTag, true}, &kGoodbye, sizeof(kGoodbye));
        requests.Post({peer, kHeaderTag, false}, &headers->emplace_back(), sizeof(Header));
      }
      if (requests.FinishQuietly()) {
        status_messages.Poll();
        return std::ranges::count(*headers, kGoodbye, &Header::fingerprint) == std::ssize(*headers);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's calls are all over.
    }
    if (!requests.Cancel()) KeepForever(headers);
    return false;
  }

  const bool has_one_host_;
  const int64_t round_bytes_;
  const std::thread::id thread_ = std::this_thread::get_id();
  LinkSpeed link_speed_;
  RemoteTransfers transfers_[2];
  // All repeated calls share it, one at a time.
  Storage short_scratch_;
  std::vector<bool> is_in_touch_;
  Deadline next_look_{{}};
  Counter bytes_received_;
  Counter cross_host_bytes_;
  Counter synchronizations_;
};

}  // namespace

void KeepForever(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(memory));
}

std::unique_ptr<Transport> MakeTransport(std::unique_ptr<Network> network,
                                         const Membership& membership,
                                         const WorldOptions& options) {
  return std::make_unique<NetworkTransport>(std::move(network), membership, options);
}

}  // namespace dtensor::network
