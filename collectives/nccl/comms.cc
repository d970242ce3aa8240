#include "dtensor/collectives/nccl/comms.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <ranges>
#include <thread>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/error.h"
#include "dtensor/tensor/text.h"

namespace dtensor::nccl {
namespace {

// Each takes hundreds of megabytes of the GPU.
constexpr int kMostComms = 17;
// A launch takes microseconds, unless NCCL must first connect to a peer.
constexpr int kPollsBeforeNapping = 2000;
constexpr std::chrono::seconds kLongestAbort(8);

absl::Status StatusOf(ncclResult_t code, std::string_view what) {
  if (code == ncclSuccess || code == ncclInProgress) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("NCCL failed in ", what, ": ",
                                             ncclGetErrorString(code), " (",
                                             Escaped(ncclGetLastError(nullptr)), ")"));
}

void Check(ncclResult_t code, std::string_view what) { OrThrow(StatusOf(code, what)); }

ncclConfig_t NonBlocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

ncclDataType_t TypeOf(DType dtype) {
  // In the order of DType. Those that it can't reduce never come here.
  constexpr ncclDataType_t kTypes[] = {ncclFloat64,  ncclFloat32,  ncclFloat16, ncclBfloat16,
                                       ncclNumTypes, ncclNumTypes, ncclInt64,   ncclInt32,
                                       ncclNumTypes, ncclInt8,     ncclUint8,   ncclUint8};
  return kTypes[static_cast<int>(dtype)];
}

ncclRedOp_t OperatorOf(DType dtype, Reduction reduction) {
  // In the order of Reduction.
  constexpr ncclRedOp_t kOfNumbers[] = {ncclSum, ncclSum, ncclMax, ncclMin, ncclProd};
  constexpr ncclRedOp_t kOfBools[] = {ncclMax, ncclMax, ncclMax, ncclMin, ncclMin};
  return (dtype == DType::kBool ? kOfBools : kOfNumbers)[static_cast<int>(reduction)];
}

ncclResult_t Enqueue(const Operation& operation, absl::Span<std::byte* const> bases,
                     ncclComm_t comm, CudaStream stream) {
  const std::byte* from = bases[operation.from.base] + operation.from.offset;
  std::byte* to = bases[operation.to.base] + operation.to.offset;
  const size_t count = operation.count;
  const ncclDataType_t type = TypeOf(operation.dtype);
  const ncclRedOp_t reduce = OperatorOf(operation.dtype, operation.reduction);
  switch (operation.kind) {
    case Operation::kSend:
      return ncclSend(from, count, type, operation.peer, comm, stream);
    case Operation::kReceive:
      return ncclRecv(to, count, type, operation.peer, comm, stream);
    case Operation::kAllGather:
      return ncclAllGather(from, to, count, type, comm, stream);
    case Operation::kReduceScatter:
      return ncclReduceScatter(from, to, count, type, reduce, comm, stream);
    case Operation::kAllReduce:
      return ncclAllReduce(from, to, count, type, reduce, comm, stream);
    case Operation::kBroadcast:
      return ncclBroadcast(from, to, count, type, operation.peer, comm, stream);
  }
  return ncclInvalidArgument;
}

// NCCL's teardown can wait for a stalled peer for ever. It is then left to its thread.
void RunForAtMost(std::chrono::milliseconds longest, int gpu, std::function<void()> work) {
  std::packaged_task<void()> task([gpu, work = std::move(work)] {
    cudaSetDevice(gpu);
    work();
  });
  const std::future<void> ended = task.get_future();
  std::thread thread(std::move(task));
  ended.wait_for(longest) == std::future_status::ready ? thread.join() : thread.detach();
}

std::vector<int> Sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

void Comms::CheckVersion() {
  int version = 0;
  Check(ncclGetVersion(&version), "joining");
  // Older ones can't abort several communicators in one group, and would hang.
  if (version >= NCCL_VERSION(2, 22, 0)) return;
  throw Error(absl::FailedPreconditionError(
      absl::StrCat("this is NCCL ", version / 10000, ".", version / 100 % 100, ".", version % 100,
                   ", and dtensor needs 2.22 or later; put its folder first in LD_LIBRARY_PATH")));
}

std::string Comms::MakeId() {
  ncclUniqueId id;
  Check(ncclGetUniqueId(&id), "joining");
  return {id.internal, sizeof(id.internal)};
}

size_t Comms::IdBytes() { return sizeof(ncclUniqueId); }

void Comms::Open(std::string_view id, int rank, int size) {
  rank_ = rank;
  cudaGetDevice(&gpu_);
  groups_.push_back({std::vector<int>(size), 0});
  std::iota(groups_[kWorld].members.begin(), groups_[kWorld].members.end(), 0);
  ncclUniqueId unique;
  id.copy(unique.internal, sizeof(unique.internal));
  ncclConfig_t config = NonBlocking();
  {
    const auto lock = LockToUse(kWorld);
    ncclComm_t world = nullptr;
    const ncclResult_t code = ncclCommInitRankConfig(&world, size, unique, rank, &config);
    if (world != nullptr) handles_.push_back(world);
    Check(code, "joining");
  }
  Settle(kWorld, "joining");
}

std::optional<int> Comms::Find(const Exchange::Collective& collective) const {
  if (collective.group.size() == members(kWorld).size()) return kWorld;
  // The groups of a partition may share work in the plan, so they must all choose alike.
  const auto found = collective.partition != 0
                         ? std::ranges::find(groups_, collective.partition, &Group::partition)
                         : std::ranges::find(groups_, Sorted(collective.group), &Group::members);
  if (found == groups_.end()) return std::nullopt;
  return static_cast<int>(found - groups_.begin());
}

bool Comms::WantsSplit(const Exchange::Collective& collective) const {
  return collective.partition != 0 && count() < kMostComms && !Find(collective);
}

void Comms::Split(const Exchange::Collective& collective) {
  std::vector<int> group = Sorted(collective.group);
  ncclConfig_t config = NonBlocking();
  {
    const auto lock = LockToUse(kWorld);
    Check(ncclCommSplit(handles_[kWorld], group.front(), rank_, splitting_.get(), &config),
          "a split");
  }
  Settle(kWorld, "a split");
  {
    const auto lock = LockToUse(kWorld);
    ncclComm_t child = std::atomic_ref(*splitting_).exchange(nullptr);
    if (child == nullptr) Check(ncclInternalError, "a split");
    handles_.push_back(child);
  }
  groups_.push_back({std::move(group), collective.partition});
  Settle(count() - 1, "a split");
}

void Comms::Launch(int comm, absl::Span<const Operation> operations,
                   absl::Span<std::byte* const> bases, CudaStream stream) {
  if (operations.empty()) return;
  {
    const auto lock = LockToUse(comm);
    Check(ncclGroupStart(), "a launch");
    absl::Status status;
    for (size_t i = 0; i < operations.size() && status.ok(); ++i) {
      status = StatusOf(Enqueue(operations[i], bases, handles_[comm], stream), "a launch");
    }
    status.Update(StatusOf(ncclGroupEnd(), "a launch"));
    OrThrow(status);
  }
  Settle(comm, "a launch");
}

std::unique_lock<std::mutex> Comms::LockToUse(int comm) {
  std::unique_lock lock(mutex_);
  if (is_aborted_) throw Error(absl::AbortedError("NCCL has been aborted"));
  last_used_ = comm;
  return lock;
}

// Until this returns, the last call on `comm` has not reached its stream.
void Comms::Settle(int comm, std::string_view what, std::optional<Clock::time_point> deadline) {
  for (int64_t polls = 0;; ++polls) {
    ncclResult_t state = ncclSuccess;
    {
      const auto lock = LockToUse(comm);
      Check(ncclCommGetAsyncError(handles_[comm], &state), what);
      Check(state, what);
    }
    if (state == ncclSuccess) return;
    if (deadline && Clock::now() > *deadline) throw Error(absl::DeadlineExceededError(what));
    if (polls < kPollsBeforeNapping) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

absl::Status Comms::AsyncError() {
  const std::lock_guard lock(mutex_);
  absl::Status status;
  for (ncclComm_t handle : handles_) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t code = ncclCommGetAsyncError(handle, &state);
    status.Update(StatusOf(code != ncclSuccess ? code : state, "a transfer"));
  }
  return status;
}

void Comms::Abort() {
  std::vector<ncclComm_t> handles;
  {
    const std::lock_guard lock(mutex_);
    is_aborted_ = true;
    handles = std::exchange(handles_, {});
    if (handles.empty()) return;
    // An abort waits for its communicator's launch, which may be stuck behind another's kernel.
    std::swap(handles[last_used_], handles.back());
  }
  RunForAtMost(kLongestAbort, gpu_, [handles, splitting = splitting_] {
    // It also frees memory, which waits for the others' kernels: all must go at once.
    ncclGroupStart();
    for (ncclComm_t handle : handles) ncclCommAbort(handle);
    ncclGroupEnd();
    if (ncclComm_t child = std::atomic_ref(*splitting).exchange(nullptr)) ncclCommAbort(child);
  });
}

void Comms::Close(std::chrono::milliseconds timeout) {
  timeout = std::min<std::chrono::milliseconds>(timeout, std::chrono::years(1));
  const Clock::time_point deadline = Clock::now() + timeout;
  for (int comm = count() - 1; comm >= 0; --comm) {
    {
      const auto lock = LockToUse(comm);
      Check(ncclCommFinalize(handles_[comm]), "leaving");
    }
    Settle(comm, "leaving", deadline);
  }
  std::vector<ncclComm_t> handles;
  {
    const auto lock = LockToUse(kWorld);
    handles = std::exchange(handles_, {});
  }
  RunForAtMost(timeout, gpu_, [handles] {
    for (ncclComm_t handle : handles | std::views::reverse) ncclCommDestroy(handle);
  });
}

}  // namespace dtensor::nccl
