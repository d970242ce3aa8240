#include "dtensor/collectives/join.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/backends.h"
#include "dtensor/collectives/launcher.h"
#include "dtensor/collectives/shm/rendezvous.h"
#include "dtensor/collectives/shm/shm_transport.h"
#include "dtensor/tensor/gpu.h"

namespace dtensor {
namespace {

// Rank 0's port comes from these: below torchrun's default, and the ephemeral ports.
constexpr int kFirstPort = 15000;
constexpr int kPortCount = 14000;

// What the ranks under MPI tell each other first.
struct Introduction {
  uint64_t machine;
  // Equal for processes that can meet at a Rendezvous.
  uint64_t host;
  uint64_t settings;
  uint64_t random;
  cpu_set_t cores;
};

Introduction Introduce(uint64_t settings) {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  const uint64_t machine = Hasher().AddBytes(boot.empty() ? name : boot).value();
  std::random_device random;
  return {machine, Hasher().Add(machine).AddBytes(name).Add(network.st_ino).Add(geteuid()).value(),
          settings, uint64_t{random()} << 32 | random(), shm::CoreShare::Allowed()};
}

class Joiner {
 public:
  explicit Joiner(JoinOptions options) : options_(std::move(options)), world_(options_.world) {}

  absl::StatusOr<std::unique_ptr<World>> Join() {
    DT_RETURN_IF_ERROR(ReadEnvironment());
    DT_RETURN_IF_ERROR(CheckLinked(backend_));
    DT_ASSIGN_OR_RETURN(shm::Seat seat, UsesMpi() ? MeetThroughMpi() : MeetOnThisHost());
    DT_ASSIGN_OR_RETURN(std::unique_ptr<Transport> transport, Connect(std::move(seat)));
    auto world = std::make_unique<World>(std::move(transport), world_);
    if (options_.announce) {
      const std::string line = absl::StrCat(
          "dtensor: ", world->ToString(), " (",
          options_.mpi_communicator ? "the caller's MPI communicator" : launcher_.name(), ")",
          lacks_gpus_ ? "; on the CPU, since there are fewer GPUs than ranks\n" : "\n");
      static_cast<void>(std::fputs(line.c_str(), stderr));
    }
    return world;
  }

  // After a failure, other ranks may never come to MPI's next collective.
  void GiveUp() {
    if (mpi_ != nullptr) mpi_->Abandon();
  }

 private:
  absl::Status ReadEnvironment() {
    if (!options_.mpi_communicator) {
      DT_ASSIGN_OR_RETURN(launcher_, Launcher::Detect(EnvironmentVariable));
    }
    if (const auto text = EnvironmentVariable("DTENSOR_TIMEOUT")) {
      DT_ASSIGN_OR_RETURN(world_.timeout, WithContext(ParseTimeout(*text), "DTENSOR_TIMEOUT"));
    }
    if (const auto text = EnvironmentVariable("DTENSOR_PORT")) {
      DT_ASSIGN_OR_RETURN(const int64_t port, ParseInteger(*text, "DTENSOR_PORT"));
      if (port < 1 || port > 65535)
        return Invalid("DTENSOR_PORT is ", port, ", outside 1 to 65535");
      port_ = static_cast<int>(port);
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

  bool UsesMpi() const {
    return backend_ == Backend::kMpi || options_.mpi_communicator ||
           launcher_.kind == Launcher::Kind::kMpirun;
  }

  uint64_t Settings(int size) const {
    Hasher hasher = Hasher().Add(backend_).Add(world_.memory_budget).Add(world_.check_calls);
    for (int rank = 0; rank < size; ++rank) hasher.Add(world_.hosts.HostOf(rank));
    return hasher.Add(world_.share_gpus).Add(world_.overlap_bytes).value();
  }

  absl::Status RefuseLauncher() const {
    const std::string_view mpi_launcher =
        launcher_.kind == Launcher::Kind::kSlurm ? "srun --mpi=pmix or mpirun" : "mpirun";
    if (backend_ == Backend::kMpi) {
      return Invalid("mpi can't find the ranks of this ", launcher_.name(), "; start them with ",
                     mpi_launcher, ", or use ", HasSeveralHosts() ? "nccl" : "shm or nccl");
    }
    return Invalid(
        "the ranks of this ", launcher_.name(),
        " are on several hosts, and shm works inside one; use nccl on GPUs, or mpi with ",
        mpi_launcher);
  }

  absl::StatusOr<shm::Seat> MeetOnThisHost() {
    if (backend_ == Backend::kShm && HasSeveralHosts()) return RefuseLauncher();
    // A program may join again, while a slower rank is still joining the first time.
    static std::atomic<int> joins = 0;
    job_ = Hasher().Add(launcher_.kind).AddBytes(launcher_.job).Add(joins++).value();
    return shm::Rendezvous{.job = Hasher().Add(job_).AddBytes(launcher_.host).value(),
                           .world_rank = launcher_.rank,
                           .world_size = launcher_.size,
                           .local_rank = launcher_.local_rank,
                           .local_size = launcher_.local_size,
                           .settings = Settings(launcher_.size),
                           .timeout = world_.timeout}
        .Meet();
  }

  absl::StatusOr<std::vector<Introduction>> OpenMpi() {
    const bool is_launched = !options_.mpi_communicator && launcher_.size > 1;
    if (is_launched && !launcher_.starts_mpi) return RefuseLauncher();
    DT_RETURN_IF_ERROR(CheckLinked(Backend::kMpi));
    DT_ASSIGN_OR_RETURN(mpi_,
                        Backends::Linked().open_mpi(options_.mpi_communicator, world_.timeout));
    if (is_launched && mpi_->size() != launcher_.size) {
      return Invalid(launcher_.name(), " started ", launcher_.size, " ranks, but MPI finds ",
                     mpi_->size(),
                     "; use the launcher of the MPI that this program was built "
                     "with, or build it with DTENSOR_MPI_HOME");
    }
    DT_RETURN_IF_ERROR(CheckOptions(world_, mpi_->size()));
    const Introduction own = Introduce(Settings(mpi_->size()));
    DT_ASSIGN_OR_RETURN(const std::string bytes,
                        mpi_->AllGather({reinterpret_cast<const char*>(&own), sizeof(own)}));
    std::vector<Introduction> all(mpi_->size());
    std::memcpy(all.data(), bytes.data(), bytes.size());
    return all;
  }

  absl::StatusOr<shm::Seat> MeetThroughMpi() {
    DT_ASSIGN_OR_RETURN(const std::vector<Introduction> all, OpenMpi());
    const int rank = mpi_->rank();
    std::vector<uint64_t> real_hosts;
    std::vector<cpu_set_t> cores;
    for (int other = 0; other < std::ssize(all); ++other) {
      if (all[other].settings != all[0].settings) return shm::DifferentSettingsError(0, other);
      real_hosts.push_back(all[other].host);
      if (all[other].machine == all[rank].machine) cores.push_back(all[other].cores);
    }
    // Only mpi keeps apart the hosts that the caller declares, since only it has another way.
    const Hosts hosts = DivideHosts(backend_ == Backend::kMpi ? world_.hosts : Hosts(), real_hosts);
    job_ = all[0].random;
    shm::Rendezvous rendezvous{.job = Hasher().Add(job_).Add(hosts.HostOf(rank)).value(),
                               .world_rank = rank,
                               .world_size = mpi_->size(),
                               .timeout = world_.timeout};
    for (int other = 0; other < std::ssize(all); ++other) {
      if (hosts.HostOf(other) != hosts.HostOf(rank)) continue;
      rendezvous.local_rank += other < rank ? 1 : 0;
      ++rendezvous.local_size;
    }
    if (backend_ == Backend::kShm && rendezvous.local_size < mpi_->size()) {
      return Invalid("the ranks are on several hosts, and shm works inside one; use mpi or nccl");
    }
    if (backend_ == Backend::kMpi) world_.hosts = hosts;
    DT_ASSIGN_OR_RETURN(shm::Seat seat, rendezvous.Meet());
    seat.cores = shm::CoreShare::Of(all[rank].cores, cores);
    return seat;
  }

  absl::StatusOr<std::unique_ptr<Transport>> Connect(shm::Seat seat) {
    if (backend_ == Backend::kShm) return std::make_unique<shm::ShmTransport>(seat, world_);
    if (backend_ == Backend::kMpi)
      return Backends::Linked().make_mpi(std::move(mpi_), seat, world_);
    NcclMember member{.gpu = options_.gpu,
                      .mpi = std::move(mpi_),
                      .job = Hasher().Add(job_).Add(Settings(seat.world_size)).value()};
    member.seat = std::move(seat);
    member.root_host = launcher_.root_host;
    member.listen_address = EnvironmentVariable("DTENSOR_LISTEN").value_or("");
    member.root_port = port_.value_or(kFirstPort + static_cast<int>(job_ % kPortCount));
    return Backends::Linked().make_nccl(std::move(member), world_);
  }

  const JoinOptions options_;
  WorldOptions world_;
  Launcher launcher_;
  Backend backend_ = Backend::kShm;
  bool lacks_gpus_ = false;
  std::unique_ptr<MpiSession> mpi_;
  uint64_t job_ = 0;
  std::optional<int> port_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<World>> JoinWorld(const JoinOptions& options) {
  Joiner joiner(options);
  absl::StatusOr<std::unique_ptr<World>> world = joiner.Join();
  if (!world.ok()) joiner.GiveUp();
  return world;
}

}  // namespace dtensor
