#include "dtensor/collectives/join.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <map>
#include <random>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/bootstrap/backends.h"
#include "dtensor/collectives/internal/host/host_id.h"
#include "dtensor/collectives/internal/host/rendezvous.h"
#include "dtensor/collectives/launcher.h"
#include "dtensor/mesh/device_mesh.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {
namespace {

// Rank 0's port comes from these: below torchrun's default, and the ephemeral ports.
constexpr int kFirstPort = 15000;
constexpr int kPortCount = 14000;

// What the ranks of a meeting tell each other first.
struct Introduction {
  uint64_t machine;
  // Equal for processes that can meet at a Rendezvous.
  uint64_t host;
  uint64_t settings;
  uint64_t random;
};

Introduction Introduce(uint64_t settings, std::string_view launchers_host) {
  std::random_device random;
  return {MachineId(), Hasher().Add(HostId()).AddBytes(launchers_host).value(), settings,
          uint64_t{random()} << 32 | random()};
}

template <typename T>
absl::StatusOr<std::vector<T>> GatherValues(Meeting& meeting, const T& own) {
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> parts,
                      meeting.AllGather({reinterpret_cast<const char*>(&own), sizeof(own)}));
  std::vector<T> all(parts.size());
  for (size_t i = 0; i < all.size(); ++i)
    parts[i].copy(reinterpret_cast<char*>(&all[i]), sizeof(T));
  return all;
}

class Joiner {
 public:
  // Without a store it looks for a launcher.
  explicit Joiner(JoinOptions options, Store* store = nullptr, int rank = 0, int size = 1)
      : options_(std::move(options)),
        world_(options_.world),
        store_(store),
        launcher_{.rank = rank, .size = size} {}

  absl::StatusOr<std::unique_ptr<World>> Join() {
    absl::StatusOr<std::unique_ptr<Transport>> transport = Connect();
    if (meeting_ != nullptr)
      transport.ok() ? meeting_->Finish() : meeting_->Abandon(transport.status());
    if (!transport.ok()) return transport.status();
    auto world = std::make_unique<World>(*std::move(transport), world_);
    if (options_.announce) {
      const std::string line = absl::StrCat(
          "dtensor: ", world->ToString(), " (",
          store_ != nullptr           ? "the caller's store"
          : options_.mpi_communicator ? "the caller's MPI communicator"
                                      : launcher_.name(),
          ")", lacks_gpus_ ? "; on the CPU, since there are fewer GPUs than ranks\n" : "\n");
      static_cast<void>(std::fputs(line.c_str(), stderr));
    }
    return world;
  }

 private:
  absl::StatusOr<std::unique_ptr<Transport>> Connect() {
    DT_RETURN_IF_ERROR(ReadEnvironment());
    DT_RETURN_IF_ERROR(CheckLinked(backend_));
    DT_ASSIGN_OR_RETURN(meeting_, OpenMeeting());
    DT_ASSIGN_OR_RETURN(Membership membership,
                        meeting_ != nullptr ? FindHostsAndMeet() : MeetOnThisHost());
    return Backends::Linked()[backend_]({std::move(membership), meeting_, options_.gpu}, world_);
  }

  absl::Status ReadEnvironment() {
    if (!options_.mpi_communicator && store_ == nullptr) {
      DT_ASSIGN_OR_RETURN(launcher_, Launcher::Detect(EnvironmentVariable));
      // A program may join again, while a slower rank is still joining the first time.
      static std::atomic<int> joins = 0;
      job_ = Hasher().Add(launcher_.kind).AddBytes(launcher_.job).Add(joins++).value();
    }
    if (const auto text = EnvironmentVariable("DTENSOR_TIMEOUT")) {
      DT_ASSIGN_OR_RETURN(world_.timeout, WithContext(ParseTimeout(*text), "DTENSOR_TIMEOUT"));
    }
    DT_RETURN_IF_ERROR(CheckOptions(world_, launcher_.size));
    if (options_.backend) {
      backend_ = *options_.backend;
    } else if (const auto name = EnvironmentVariable("DTENSOR_BACKEND")) {
      DT_ASSIGN_OR_RETURN(backend_, WithContext(ParseBackend(*name), "DTENSOR_BACKEND"));
    } else if (CheckLinked(Backend::kNccl).ok() && Gpu::Count().ok()) {
      lacks_gpus_ = LacksGpus(*Gpu::Count());
      backend_ = lacks_gpus_ ? Backend::kShm : Backend::kNccl;
    } else if (options_.mpi_communicator || launcher_.kind == Launcher::Kind::kMpirun ||
               (launcher_.starts_mpi && HasSeveralHosts())) {
      backend_ = Backend::kMpi;
    } else {
      takes_ucx_if_needed_ = true;
    }
    return absl::OkStatus();
  }

  // Our own launcher is how a program is first tried, on any machine. A rank that sees one GPU may
  // have been given its own by a wrapper.
  bool LacksGpus(int gpus) const {
    return launcher_.kind == Launcher::Kind::kDtensor && gpus < launcher_.local_size &&
           !options_.gpu && !world_.share_gpus &&
           (gpus > 1 || !EnvironmentVariable("CUDA_VISIBLE_DEVICES"));
  }

  bool HasSeveralHosts() const { return launcher_.local_size < launcher_.size; }

  uint64_t Settings(int size) const {
    Hasher hasher = Hasher().Add(backend_).Add(world_.memory_budget).Add(world_.check_calls);
    for (int rank = 0; rank < size; ++rank) hasher.Add(world_.hosts.HostOf(rank));
    return hasher.Add(world_.share_gpus).Add(world_.overlap_bytes).value();
  }

  // Null if the ranks need only meet on this host.
  absl::StatusOr<std::shared_ptr<Meeting>> OpenMeeting() {
    const bool must_use_mpi = backend_ == Backend::kMpi || options_.mpi_communicator ||
                              launcher_.kind == Launcher::Kind::kMpirun;
    if (store_ != nullptr) {
      if (must_use_mpi) return Invalid("MPI can't find ranks that meet at a store; use ucx");
      return MeetAtStore(store_, launcher_.rank, launcher_.size, world_.timeout);
    }
    if (must_use_mpi) return OpenMpi();
    if (!HasSeveralHosts() && backend_ != Backend::kUcx) return nullptr;
    if (backend_ == Backend::kShm && !takes_ucx_if_needed_) return ShmCannotSpanHosts();
    // Slurm may offer an MPI interface that ours lacks, so its channel is taken only for PMIx.
    if (launcher_.starts_mpi && EnvironmentVariable("PMIX_RANK") &&
        !EnvironmentVariable("DTENSOR_SECRET"))
      return OpenMpi();
    if (launcher_.size > 1) {
      DT_ASSIGN_OR_RETURN(own_store_, OpenLaunchersStore());
    }
    return MeetAtStore(own_store_.get(), launcher_.rank, launcher_.size, world_.timeout);
  }

  absl::StatusOr<std::unique_ptr<Store>> OpenLaunchersStore() const {
    const ServedStoreOptions options{
        .is_server = launcher_.rank == 0,
        .name = absl::StrCat(absl::Hex(job_)),
        .timeout = world_.timeout,
        .listen_address = std::string(EnvironmentVariable("DTENSOR_LISTEN").value_or(""))};
    if (!HasSeveralHosts()) return OpenHostStore(options);
    auto port = static_cast<int64_t>(kFirstPort + job_ % kPortCount);
    if (const auto text = EnvironmentVariable("DTENSOR_PORT")) {
      DT_ASSIGN_OR_RETURN(port, ParseInteger(*text, "DTENSOR_PORT"));
      if (port < 1 || port > 65535)
        return Invalid("DTENSOR_PORT is ", port, ", outside 1 to 65535");
    }
    auto store = OpenTcpStore(launcher_.root_host, static_cast<int>(port), options);
    const absl::Status& status = store.status();
    if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return store;
    return absl::Status(status.code(),
                        absl::StrCat("rank ", launcher_.rank, ": ", status.message(),
                                     options.is_server ? "; check DTENSOR_LISTEN"
                                                       : "; check MASTER_ADDR and the firewall",
                                     ", or set DTENSOR_PORT"));
  }

  absl::StatusOr<std::shared_ptr<Meeting>> OpenMpi() const {
    const bool is_launched = !options_.mpi_communicator && launcher_.size > 1;
    if (is_launched && !launcher_.starts_mpi) {
      return Invalid(
          "mpi can't find the ranks of this ", launcher_.name(), "; start them with ",
          launcher_.kind == Launcher::Kind::kSlurm ? "srun --mpi=pmix or mpirun" : "mpirun",
          ", or use ", HasSeveralHosts() ? "ucx" : "shm", " or nccl");
    }
    DT_RETURN_IF_ERROR(CheckLinked(Backend::kMpi));
    DT_ASSIGN_OR_RETURN(std::shared_ptr<Meeting> mpi,
                        Backends::Linked().open_mpi(options_.mpi_communicator, world_.timeout));
    if (!is_launched || mpi->size() == launcher_.size) return mpi;
    absl::Status refusal = Invalid(launcher_.name(), " started ", launcher_.size,
                                   " ranks, but MPI finds ", mpi->size(),
                                   "; use the launcher of the MPI that this program was "
                                   "built with, or build it with DTENSOR_MPI_HOME");
    mpi->Abandon(refusal);
    return refusal;
  }

  static absl::Status ShmCannotSpanHosts() {
    return Invalid(
        "the ranks are on several hosts, and shm works inside one; use ucx, mpi or nccl");
  }

  absl::StatusOr<Membership> MeetOnThisHost() const {
    return Rendezvous{.job = Hasher().Add(job_).AddBytes(launcher_.host).value(),
                      .world_rank = launcher_.rank,
                      .world_size = launcher_.size,
                      .local_rank = launcher_.local_rank,
                      .local_size = launcher_.local_size,
                      .settings = Settings(launcher_.size),
                      .timeout = world_.timeout,
                      .arena_bytes = world_.arena_bytes}
        .Meet();
  }

  absl::StatusOr<Membership> FindHostsAndMeet() {
    const int rank = meeting_->rank();
    const int size = meeting_->size();
    DT_RETURN_IF_ERROR(CheckOptions(world_, size));
    DT_ASSIGN_OR_RETURN(const auto all,
                        GatherValues(*meeting_, Introduce(Settings(size), launcher_.host)));
    std::vector<uint64_t> real_hosts;
    for (int other = 0; other < size; ++other) {
      if (all[other].settings != all[0].settings) return DifferentSettingsError(0, other);
      real_hosts.push_back(all[other].host);
    }
    if (backend_ == Backend::kShm && std::ranges::count(real_hosts, real_hosts[0]) < size) {
      if (!takes_ucx_if_needed_) return ShmCannotSpanHosts();
      backend_ = Backend::kUcx;
      DT_RETURN_IF_ERROR(CheckLinked(backend_));
    }
    // Only these keep apart the hosts that the caller declares, since only they have another way.
    const bool has_network = backend_ == Backend::kMpi || backend_ == Backend::kUcx;
    const Hosts hosts = DivideHosts(has_network ? world_.hosts : Hosts(), real_hosts);
    if (has_network) world_.hosts = hosts;
    Rendezvous rendezvous{.job = Hasher().Add(all[0].random).Add(hosts.HostOf(rank)).value(),
                          .world_rank = rank,
                          .world_size = size,
                          .timeout = world_.timeout,
                          .arena_bytes = world_.arena_bytes};
    for (int other = 0; other < size; ++other) {
      if (hosts.HostOf(other) != hosts.HostOf(rank)) continue;
      rendezvous.local_rank += other < rank ? 1 : 0;
      ++rendezvous.local_size;
    }
    DT_ASSIGN_OR_RETURN(Membership membership, rendezvous.Meet());
    DT_RETURN_IF_ERROR(ShareCoresOfMachine(all, hosts, membership));
    return membership;
  }

  // A rendezvous knows only its own host's ranks, and several hosts may be on one machine.
  absl::Status ShareCoresOfMachine(const std::vector<Introduction>& all, const Hosts& hosts,
                                   Membership& membership) {
    std::map<uint64_t, int> host_of_machine;
    bool is_any_shared = false;
    for (int rank = 0; rank < std::ssize(all); ++rank)
      is_any_shared |=
          host_of_machine.try_emplace(all[rank].machine, hosts.HostOf(rank)).first->second !=
          hosts.HostOf(rank);
    if (!is_any_shared) return absl::OkStatus();
    DT_ASSIGN_OR_RETURN(const auto cores, GatherValues(*meeting_, CoreShare::Allowed()));
    std::vector<cpu_set_t> near;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank].machine == all[meeting_->rank()].machine) near.push_back(cores[rank]);
    }
    membership.cores = CoreShare::Of(cores[meeting_->rank()], near);
    return absl::OkStatus();
  }

  const JoinOptions options_;
  WorldOptions world_;
  Store* const store_;
  Launcher launcher_;
  uint64_t job_ = 0;
  Backend backend_ = Backend::kShm;
  bool takes_ucx_if_needed_ = false;
  bool lacks_gpus_ = false;
  std::unique_ptr<Store> own_store_;
  std::shared_ptr<Meeting> meeting_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<World>> JoinWorld(const JoinOptions& options) {
  return Joiner(options).Join();
}

absl::StatusOr<std::unique_ptr<World>> JoinWorld(int rank, int size, Store& store,
                                                 const JoinOptions& options) {
  if (size < 1 || size > kMaxRanks)
    return Invalid("the size is ", size, ", outside 1 to ", kMaxRanks);
  if (rank < 0 || rank >= size) return Invalid("the rank is ", rank, ", outside 0 to ", size - 1);
  return Joiner(options, &store, rank, size).Join();
}

}  // namespace dtensor
