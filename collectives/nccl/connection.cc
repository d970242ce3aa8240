#include "dtensor/collectives/nccl/connection.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/nccl/id_service.h"
#include "dtensor/tensor/cuda/runtime.h"

namespace dtensor::nccl {
namespace {

constexpr size_t kBusIdBytes = 32;
constexpr std::string_view kRemedies =
    "; start one rank per GPU, choose shm or mpi to run on the CPU, or set share_gpus for a test";

// NCCL reads its host's id and its network once in a process.
void CheckSharingIsAsBefore(bool shares_gpus) {
  static const bool first_shares = shares_gpus;
  if (shares_gpus == first_shares) return;
  throw Error(
      Invalid("share_gpus must be the same in every nccl world of a process, and its first ",
              first_shares ? "had" : "didn't have", " it"));
}

// NCCL refuses two ranks with one host and one GPU. As different hosts they talk over sockets.
void PoseAsOwnHost(const shm::Seat& seat) {
  setenv("NCCL_HOSTID", absl::StrCat("dtensor-", seat.world_rank(), "-", getpid()).c_str(), 1);
  setenv("NCCL_MNNVL_ENABLE", "0", /*overwrite=*/0);
  if (seat.segment->size() < seat.world_size) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  setenv("NCCL_NET", "Socket", /*overwrite=*/0);
}

}  // namespace

Connection::Connection(NcclMember member, const WorldOptions& options)
    : member_(std::move(member)),
      timeout_(options.timeout),
      shares_gpus_(options.share_gpus),
      board_(member_.seat) {
  seat().segment->Join(seat().local_rank);
}

void Connection::Open(Hosts& hosts) {
  Comms::CheckVersion();
  const int index = PickGpu();
  cuda::Check(cudaSetDevice(index), "selecting a GPU");
  gpu_ = &cuda::CudaGpu::Of(index);
  stream_ = gpu_->TakeStream();
  kernel_stream_ = gpu_->TakeStream();
  gpu_->SetGuard(this, [this] { return status(); });
  CheckSharingIsAsBefore(shares_gpus_);
  if (shares_gpus_) PoseAsOwnHost(seat());

  const std::string id = AgreeOnId();
  watchdog_.emplace(seat(), board_, comms_, timeout_);
  watchdog_->Begin("joining");
  comms_.Open(id, seat().world_rank(), seat().world_size);
  const StreamScope scope(gpu_->allocator().device(), stream_);
  if (seat().segment->size() < seat().world_size) FindHosts(hosts);
  if (hosts.Partition(comms_.members(Comms::kWorld)).size() > 1)
    trailers_.emplace(seat(), hosts, board_.verdict(), *gpu_, comms_, stream_);
  watchdog_->End({});
}

absl::Status Connection::status() const {
  if (const absl::Status found = StatusOf(board_.verdict()); !found.ok())
    seat().segment->Poison(found);
  absl::Status first = seat().segment->status();
  if (!first.ok()) has_reported_ = true;
  return first;
}

void Connection::Poison(const absl::Status& cause) const {
  // What a GPU has found came first.
  if (status().ok()) seat().segment->Poison(cause);
  // At once, since some versions of NCCL abort their own kernels when they fail to connect.
  board_.verdict().Store(Verdict::kAborting);
}

int Connection::PickGpu() const {
  const absl::StatusOr<int> count = Gpu::Count();
  if (!count.ok()) {
    throw Error(Invalid("nccl needs a GPU, and ", count.status().message(), "; use shm or mpi"));
  }
  // A launcher may show each rank only its own.
  const int ranks = seat().segment->size();
  if (!member_.gpu && !shares_gpus_ && *count > 1 && *count < ranks) {
    throw Error(Invalid("this host has ", ranks, " ranks and ", *count, " GPUs", kRemedies));
  }
  const int index = member_.gpu.value_or(seat().local_rank % *count);
  Gpu::Of(Device::Cuda(index));  // Refuses one that isn't there.
  return index;
}

std::string Connection::AgreeOnId() {
  const bool uses_tcp = member_.mpi == nullptr && seat().segment->size() < seat().world_size;
  const IdService service{seat(), member_.root_host, member_.root_port, member_.job, timeout_};
  const std::string none(Comms::IdBytes(), '\0');
  std::string id = none;
  if (seat().world_rank() == 0) {
    id = Comms::MakeId();
    if (uses_tcp) OrThrow(service.Serve(id, member_.listen_address));
  } else if (uses_tcp && seat().local_rank == 0 &&
             seat().segment->LocalRanks(seat().world_size)[0] < 0) {
    id = OrThrow(service.Fetch(id.size()));
  }
  // The rank that talks to other hosts has more to say, so its deadline comes first.
  const auto patience =
      std::max(timeout_, std::min<std::chrono::milliseconds>(timeout_, std::chrono::years(1)) +
                             std::chrono::seconds(1));
  std::string note = gpu_->BusId();
  note.resize(kBusIdBytes);
  const std::vector<std::string> notes = OrThrow(board_.ShareNotes(note + id, patience));
  std::map<std::string, int> users;
  for (int rank = 0; rank < std::ssize(notes) && !shares_gpus_; ++rank) {
    const int world_rank = seat().segment->WorldRank(rank);
    const auto [user, is_new] = users.emplace(notes[rank].substr(0, kBusIdBytes), world_rank);
    if (is_new) continue;
    throw Error(
        Invalid("rank ", user->second, " and rank ", world_rank, " have the same GPU", kRemedies));
  }
  if (member_.mpi != nullptr) return OrThrow(member_.mpi->AllGather(id)).substr(0, id.size());
  for (size_t rank = 0; rank < notes.size() && id == none; ++rank)
    id = notes[rank].substr(kBusIdBytes);
  return id;
}

void Connection::FindHosts(Hosts& hosts) {
  const Tensor own =
      Tensor::Full({1}, seat().segment->WorldRank(0), DType::kI64, gpu_->allocator());
  const Tensor all = Tensor::Empty({seat().world_size}, DType::kI64, gpu_->allocator());
  comms_.Launch(Comms::kWorld, {{Operation::kAllGather, {0}, {1}, own.num_bytes()}},
                {own.bytes(), all.bytes()}, stream_);
  const std::vector<int64_t> firsts = all.ToVector<int64_t>();
  hosts = DivideHosts(hosts, std::vector<uint64_t>(firsts.begin(), firsts.end()));
}

Connection::~Connection() {
  shm::Segment& segment = *seat().segment;
  try {
    if (watchdog_) StreamMark(*gpu_, stream_).Wait();
  } catch (const Error& error) {
    segment.Poison(watchdog_->Explain(error.status()));
  }
  if (const absl::Status found = StatusOf(board_.verdict()); !found.ok()) segment.Poison(found);
  segment.Leave(seat().local_rank);
  bool is_closed = false;
  try {
    // A peer may still be reading this rank's buffers.
    if (watchdog_ && AwaitDepartures()) {
      const cuda::DeviceScope scope(gpu_->allocator().device().index);
      comms_.Close(timeout_);
      is_closed = true;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's calls are all over.
  }
  watchdog_.reset();
  comms_.Abort();
  if (member_.mpi != nullptr && !is_closed) member_.mpi->Abandon();
  if (gpu_ == nullptr) return;
  EndGuard();
  for (CudaStream stream : {kernel_stream_, stream_}) {
    if (stream != nullptr) gpu_->ReturnStream(stream);
  }
}

// Results outlive their world, and so must a failure that the program has not been told of. Across
// hosts, it may be that no rank has.
void Connection::EndGuard() {
  absl::Status unreported = seat().segment->status();
  if (unreported.ok() || has_reported_ || seat().segment->size() == seat().world_size)
    return gpu_->SetGuard(this, nullptr);
  const std::string line = absl::StrCat("dtensor: rank ", seat().world_rank(),
                                        " left a failed world: ", unreported.message(), "\n");
  static_cast<void>(std::fputs(line.c_str(), stderr));
  // It fails one copy. The key is one that no later world has.
  gpu_->SetGuard(gpu_, [unreported]() mutable { return std::exchange(unreported, {}); });
  gpu_->SetGuard(this, nullptr);
}

bool Connection::AwaitDepartures() const {
  const shm::Segment& segment = *seat().segment;
  const auto began = std::chrono::steady_clock::now();
  for (int rank = 0; rank < segment.size(); ++rank) {
    while (!segment.HasLeft(rank)) {
      const auto waited = std::chrono::steady_clock::now() - began;
      if (segment.is_poisoned() || segment.HasDied(rank) ||
          std::chrono::floor<std::chrono::milliseconds>(waited) >= timeout_) {
        return false;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return !segment.is_poisoned();
}

}  // namespace dtensor::nccl
