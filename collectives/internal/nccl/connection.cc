#include "dtensor/collectives/internal/nccl/connection.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "dtensor/base/internal/deadline.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::nccl {
namespace {

constexpr size_t kBusIdBytes = 32;
constexpr std::string_view kRemedies =
    "; start one rank per GPU, choose shm, ucx or mpi to run on the CPU, or set share_gpus for a "
    "test";

// NCCL reads its host's id and its network once in a process.
void CheckSharingIsAsBefore(bool shares_gpus) {
  static const bool first_shares = shares_gpus;
  if (shares_gpus == first_shares) return;
  ThrowInvalid("share_gpus must be the same in every nccl world of a process, and its first ",
               first_shares ? "had" : "didn't have", " it");
}

// NCCL refuses two ranks with one host and one GPU. As different hosts they talk over sockets.
void PoseAsOwnHost(const Membership& membership) {
  setenv("NCCL_HOSTID", absl::StrCat("dtensor-", membership.world_rank(), "-", getpid()).c_str(),
         1);
  setenv("NCCL_MNNVL_ENABLE", "0", /*overwrite=*/0);
  if (membership.segment->size() < membership.world_size) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  setenv("NCCL_NET", "Socket", /*overwrite=*/0);
}

}  // namespace

Connection::Connection(JoiningRank member, const WorldOptions& options)
    : member_(std::move(member)),
      timeout_(options.timeout),
      shares_gpus_(options.share_gpus),
      call_log_(member_.membership) {
  membership().segment->Join(membership().local_rank);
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
  if (shares_gpus_) PoseAsOwnHost(membership());

  const std::string id = AgreeOnId();
  watchdog_.emplace(membership(), call_log_, comms_, timeout_);
  watchdog_->Begin("joining");
  comms_.Open(id, membership().world_rank(), membership().world_size);
  const StreamScope scope(gpu_->allocator().device(), stream_);
  if (membership().segment->size() < membership().world_size) FindHosts(hosts);
  if (hosts.Partition(comms_.members(Comms::kWorld)).size() > 1)
    trailers_.emplace(membership(), hosts, call_log_.verdict(), *gpu_, comms_, stream_);
  watchdog_->End({});
  is_open_ = true;
}

absl::Status Connection::status() const {
  if (const absl::Status found = StatusOf(call_log_.verdict()); !found.ok())
    membership().segment->Poison(found);
  absl::Status first = membership().segment->status();
  if (!first.ok()) has_reported_ = true;
  return first;
}

void Connection::Poison(const absl::Status& cause) const {
  // What a GPU has found came first.
  if (status().ok()) membership().segment->Poison(cause);
  // At once, since some versions of NCCL abort their own kernels when they fail to connect.
  call_log_.verdict().Store(Verdict::kAborting);
}

int Connection::PickGpu() const {
  const absl::StatusOr<int> count = Gpu::Count();
  if (!count.ok())
    ThrowInvalid("nccl needs a GPU, and ", count.status().message(), "; use shm, ucx or mpi");
  // A launcher may show each rank only its own.
  const int ranks = membership().segment->size();
  if (!member_.gpu && !shares_gpus_ && *count > 1 && *count < ranks)
    ThrowInvalid("this host has ", ranks, " ranks and ", *count, " GPUs", kRemedies);
  const int index = member_.gpu.value_or(membership().local_rank % *count);
  Gpu::Of(Device::Cuda(index));  // Refuses one that isn't there.
  return index;
}

std::string Connection::AgreeOnId() {
  const std::string id = membership().world_rank() == 0 ? Comms::MakeId() : "";
  std::string note = gpu_->BusId();
  note.resize(kBusIdBytes);
  note += id;
  note.resize(kBusIdBytes + Comms::IdBytes());
  const std::vector<std::string> notes = OrThrow(call_log_.ShareNotes(note, timeout_));
  std::map<std::string, int> users;
  for (int rank = 0; rank < std::ssize(notes) && !shares_gpus_; ++rank) {
    const int world_rank = membership().segment->WorldRank(rank);
    const auto [user, is_new] = users.emplace(notes[rank].substr(0, kBusIdBytes), world_rank);
    if (is_new) continue;
    ThrowInvalid("rank ", user->second, " and rank ", world_rank, " have the same GPU", kRemedies);
  }
  if (member_.meeting != nullptr) return OrThrow(member_.meeting->AllGather(id)).front();
  return notes[membership().segment->LocalRanks(membership().world_size)[0]].substr(kBusIdBytes);
}

void Connection::FindHosts(Hosts& hosts) {
  const Tensor own =
      Tensor::Full({1}, membership().segment->WorldRank(0), DType::kI64, gpu_->allocator());
  const Tensor all = Tensor::Empty({membership().world_size}, DType::kI64, gpu_->allocator());
  comms_.Launch(Comms::kWorld, {{Operation::kAllGather, {0}, {1}, own.num_bytes()}},
                {own.bytes(), all.bytes()}, stream_);
  const std::vector<int64_t> firsts = all.ToVector<int64_t>();
  hosts = DivideHosts(hosts, std::vector<uint64_t>(firsts.begin(), firsts.end()));
}

Connection::~Connection() {
  Segment& segment = *membership().segment;
  try {
    if (watchdog_) StreamMark(*gpu_, stream_).Wait();
  } catch (const Error& error) {
    segment.Poison(watchdog_->Explain(error.status()));
  }
  if (const absl::Status found = StatusOf(call_log_.verdict()); !found.ok()) segment.Poison(found);
  segment.Leave(membership().local_rank);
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
  // A failure to join is told by the joiner, with its cause.
  if (member_.meeting != nullptr && is_open_ && !is_closed)
    member_.meeting->Abandon(absl::AbortedError("the world has failed"));
  if (gpu_ == nullptr) return;
  EndGuard();
  for (CudaStream stream : {kernel_stream_, stream_}) {
    if (stream != nullptr) gpu_->ReturnStream(stream);
  }
}

// Results outlive their world, and so must a failure that the program has not been told of. Across
// hosts, it may be that no rank has.
void Connection::EndGuard() {
  absl::Status unreported = membership().segment->status();
  if (unreported.ok() || has_reported_ || membership().segment->size() == membership().world_size)
    return gpu_->SetGuard(this, nullptr);
  const std::string line = absl::StrCat("dtensor: rank ", membership().world_rank(),
                                        " left a failed world: ", unreported.message(), "\n");
  static_cast<void>(std::fputs(line.c_str(), stderr));
  // It fails one copy. The key is one that no later world has.
  gpu_->SetGuard(gpu_, [unreported]() mutable { return std::exchange(unreported, {}); });
  gpu_->SetGuard(this, nullptr);
}

bool Connection::AwaitDepartures() const {
  const Segment& segment = *membership().segment;
  Deadline deadline(timeout_);
  for (int rank = 0; rank < segment.size(); ++rank) {
    while (!segment.HasLeft(rank)) {
      if (segment.is_poisoned() || segment.HasDied(rank) || !deadline.Nap()) return false;
    }
  }
  return !segment.is_poisoned();
}

}  // namespace dtensor::nccl
