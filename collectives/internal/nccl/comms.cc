#include "dtensor/collectives/internal/nccl/comms.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/nccl/library.h"
#include "dtensor/tensor/error.h"

namespace dtensor::nccl {
namespace {

constexpr std::chrono::microseconds kNap(200);
// A launch takes microseconds, unless it waits for a peer.
constexpr int kNapsForLaunch = 100;
constexpr std::chrono::seconds kLongestAbort(8);

absl::Status StatusOf(ncclResult_t code, std::string_view what) {
  if (code == ncclSuccess || code == ncclInProgress) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("NCCL failed in ", what, ": ",
                                             ncclGetErrorString(code), " (",
                                             Escaped(ncclGetLastError(nullptr)), ")"));
}

void Check(ncclResult_t code, std::string_view what) { OrThrow(StatusOf(code, what)); }

ncclConfig_t ConfigOf(bool is_root) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = is_root ? 0 : 1;
  config.splitShare = is_root ? 1 : 0;
  return config;
}

// The variable overrides the root's configuration.
void CheckSplitsShare() {
  const char* shares = std::getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
  if (shares == nullptr || std::string_view(shares) != "0") return;
  throw Error(absl::FailedPreconditionError(
      "with NCCL_COMM_SPLIT_SHARE_RESOURCES=0, a dead peer would hang this rank; unset it"));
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

std::vector<int> Sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

Comms::Ender::Ender(int gpu) {
  std::promise<void> ready;
  const std::future<void> is_ready = ready.get_future();
  thread_ = std::thread([gpu, ready = std::move(ready), task = task_.get_future()]() mutable {
    cudaSetDevice(gpu);
    ready.set_value();
    task.get()();
  });
  is_ready.wait();
}

Comms::Ender::~Ender() {
  if (!thread_.joinable()) return;
  task_.set_value(Task([] {}));
  thread_.join();
}

bool Comms::Ender::RunForAtMost(std::chrono::milliseconds longest, std::function<void()> work) {
  Task task(std::move(work));
  const std::future<void> ended = task.get_future();
  task_.set_value(std::move(task));
  const bool has_ended = ended.wait_for(longest) == std::future_status::ready;
  has_ended ? thread_.join() : thread_.detach();
  return has_ended;
}

void Comms::CheckVersion() {
  int version = 0;
  Check(ncclGetVersion(&version), "joining");
  // The way to abort rests on NCCL's sources, from this version on.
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
  int gpu = 0;
  cudaGetDevice(&gpu);
  ender_.emplace(gpu);
  ncclUniqueId unique;
  id.copy(unique.internal, sizeof(unique.internal));
  ncclConfig_t config = ConfigOf(/*is_root=*/true);
  ncclComm_t root = nullptr;
  {
    const auto lock = LockToUse();
    const ncclResult_t code = ncclCommInitRankConfig(&root, size, unique, rank, &config);
    if (root != nullptr) handles_.push_back(root);
    Check(code, "joining");
  }
  Settle(root, "joining");
  // By now NCCL has added the variables of its configuration file.
  CheckSplitsShare();
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  AddGroup({std::move(everyone), 0}, "joining");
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
  return collective.partition != 0 && count() < kMost && !Find(collective);
}

void Comms::Split(const Exchange::Collective& collective) {
  AddGroup({Sorted(collective.group), collective.partition}, "a split");
}

void Comms::AddGroup(Group group, std::string_view what) {
  ncclConfig_t config = ConfigOf(/*is_root=*/false);
  ncclComm_t root = nullptr;
  {
    const auto lock = LockToUse();
    root = handles_.front();
    Check(ncclCommSplit(root, group.members.front(), rank_, &shared_->splitting, &config), what);
  }
  Settle(root, what);
  const auto lock = LockToUse();
  ncclComm_t child = std::atomic_ref(shared_->splitting).exchange(nullptr);
  if (child == nullptr) Check(ncclInternalError, what);
  handles_.push_back(child);
  groups_.push_back(std::move(group));
}

void Comms::Launch(int comm, absl::Span<const Operation> operations,
                   absl::Span<std::byte* const> bases, CudaStream stream) {
  if (operations.empty()) return;
  const std::lock_guard launching(shared_->launching);
  ncclComm_t handle = nullptr;
  {
    const auto lock = LockToUse();
    handle = handles_[1 + comm];
  }
  Check(ncclGroupStart(), "a launch");
  absl::Status status;
  for (size_t i = 0; i < operations.size() && status.ok(); ++i) {
    status = StatusOf(Enqueue(operations[i], bases, handle, stream), "a launch");
  }
  const ncclResult_t ended = ncclGroupEnd();
  OrThrow(status);
  Check(ended, "a launch");
  // NCCL_COMM_BLOCKING=0 overrides the configuration.
  if (ended == ncclInProgress) Settle(handle, "a launch");
}

std::unique_lock<std::mutex> Comms::LockToUse() {
  std::unique_lock lock(mutex_);
  if (is_aborted_) throw Error(absl::AbortedError("NCCL has been aborted"));
  return lock;
}

// Waits for the last call on a non-blocking communicator.
void Comms::Settle(ncclComm_t handle, std::string_view what) {
  for (;; std::this_thread::sleep_for(kNap)) {
    const auto lock = LockToUse();
    ncclResult_t state = ncclSuccess;
    Check(ncclCommGetAsyncError(handle, &state), what);
    Check(state, what);
    if (state != ncclSuccess) continue;
    // Before NCCL 2.26 only another call joins the last one's thread. Until then `handle` points to
    // this thread's job, which launches reuse, and an abort would join and clear that under them.
    int size = 0;
    return Check(ncclCommCount(handle, &size), what);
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
  }
  if (handles.empty()) return;
  ender_->RunForAtMost(kLongestAbort, [handles, shared = shared_] {
    // NCCL wants no other thread inside it, so only a launch that is stuck is aborted from outside.
    std::unique_lock launching(shared->launching, std::defer_lock);
    for (int naps = 0; naps < kNapsForLaunch && !launching.try_lock(); ++naps)
      std::this_thread::sleep_for(kNap);
    ncclCommAbort(handles.front());
    if (!launching) launching.lock();
    for (ncclComm_t handle : handles | std::views::drop(1)) ncclCommAbort(handle);
    if (ncclComm_t child = std::atomic_ref(shared->splitting).exchange(nullptr))
      ncclCommAbort(child);
  });
}

void Comms::Close(std::chrono::milliseconds timeout) {
  std::vector<ncclComm_t> handles;
  {
    const auto lock = LockToUse();
    handles = std::exchange(handles_, {});
  }
  const auto close = [handles] {
    for (ncclComm_t handle : handles | std::views::reverse) {
      ncclResult_t state = ncclCommFinalize(handle);
      while (state == ncclInProgress && ncclCommGetAsyncError(handle, &state) == ncclSuccess)
        std::this_thread::sleep_for(kNap);
      state == ncclSuccess ? ncclCommDestroy(handle) : ncclCommAbort(handle);
    }
  };
  timeout = std::min<std::chrono::milliseconds>(timeout, std::chrono::years(1));
  if (!ender_->RunForAtMost(timeout, close)) throw Error(absl::DeadlineExceededError("leaving"));
}

}  // namespace dtensor::nccl
