// The part of NCCL's API that this project and its tests call, and its rules for the host.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <set>

#include "dtensor/testing/gpu/nccl_kernel.h"

namespace dtensor::testing::gpu {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<NcclCall> calls;
  std::vector<ncclComm_t> aborted;
};
thread_local Group group;

// They are kept, so that a use after the end is a violation and not a crash.
std::deque<ncclComm>& AllComms() {
  static auto* const comms = new std::deque<ncclComm>;
  return *comms;
}

ncclResult_t Refuse(const Machine::Access& machine, const std::string& contract) {
  machine->Violate(contract);
  return ncclInvalidUsage;
}

ncclResult_t CheckIdle(const Machine::Access& machine, ncclComm_t comm) {
  if (comm == nullptr || comm->has_ended)
    return Refuse(machine, "a communicator is used after its end");
  if (comm->job)
    return Refuse(machine, "a communicator is used while its last call is in progress");
  comm->has_unjoined_job = false;
  return comm->error;
}

bool HasKernels(const ncclComm& comm) { return comm.kernels_ended < comm.kernels_launched; }

ncclResult_t StartJob(Machine::Access& machine, ncclComm_t comm, std::function<bool()> job) {
  if (comm->is_blocking) {
    comm->is_in_use = true;
    bool is_done = false;
    machine.WaitUntil([&] { return comm->has_ended || (is_done = job()) || *comm->is_aborted; });
    comm->is_in_use = false;
    return is_done ? comm->error : ncclInternalError;
  }
  ++machine->counts(comm->device).threads_started;
  comm->job = std::move(job);
  comm->has_been_polled = false;
  comm->has_unjoined_job = true;
  return ncclInProgress;
}

ncclComm_t MakeComm(Machine& machine, ncclComm comm) {
  // NCCL reads it once in a process.
  static const char* const host = std::getenv("NCCL_HOSTID");
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING")) comm.is_blocking = *blocking != '0';
  comm.wires = std::make_shared<Wires>(comm.name, comm.size);
  comm.wires->member(comm.rank).identity =
      std::hash<std::string>()(std::to_string(comm.device) + (host != nullptr ? host : "")) | 1;
  ++machine.counts(comm.device).live_communicators;
  return &AllComms().emplace_back(std::move(comm));
}

bool HaveAllCome(ncclComm_t comm) {
  std::set<uint64_t> identities;
  for (int rank = 0; rank < comm->size; ++rank)
    identities.insert(comm->wires->member(rank).identity);
  if (identities.contains(0)) return false;
  // Two ranks with one host and one GPU.
  if (std::ssize(identities) < comm->size) comm->error = ncclInvalidUsage;
  comm->wires->RemoveFile();
  return true;
}

// Null until every rank of `parent` has made split `number`.
ncclComm_t MakeChild(Machine& machine, ncclComm_t parent, int number, const ncclConfig_t& config) {
  const int color = parent->wires->member(parent->rank).colors[number % 2];
  std::set<std::pair<int, int>> order;
  for (int rank = 0; rank < parent->size; ++rank) {
    const Wires::Member& member = parent->wires->member(rank);
    if (member.splits < number) return nullptr;
    if (member.colors[number % 2] == color) order.emplace(member.keys[number % 2], rank);
  }
  const auto own = std::ranges::find(order, parent->rank, &std::pair<int, int>::second);
  return MakeComm(
      machine, {parent->name + "." + std::to_string(number) + "." + std::to_string(color),
                static_cast<int>(std::distance(order.begin(), own)), static_cast<int>(order.size()),
                parent->device, config.blocking != 0, config.splitShare == 1,
                parent->shares_with_splits ? parent->is_aborted : std::make_shared<bool>(false)});
}

void End(Machine& machine, ncclComm_t comm) {
  comm->has_ended = true;
  comm->job = nullptr;
  comm->wires->RemoveFile();
  comm->wires = nullptr;
  --machine.counts(comm->device).live_communicators;
}

bool Overlap(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  const auto distance =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(b) - reinterpret_cast<uintptr_t>(a));
  return a_bytes > 0 && b_bytes > 0 && distance < a_bytes && -distance < b_bytes;
}

bool IsInPlace(const NcclCall& call) {
  const int64_t own = call.comm->rank * call.part_bytes();
  const auto from = reinterpret_cast<uintptr_t>(call.from);
  const auto to = reinterpret_cast<uintptr_t>(call.to);
  return call.kind == NcclCall::kAllGather       ? from == to + own
         : call.kind == NcclCall::kReduceScatter ? to == from + own
                                                 : from == to;
}

ncclResult_t CheckCall(const Machine::Access& machine, const NcclCall& call) {
  if (const ncclResult_t idle = CheckIdle(machine, call.comm); idle != ncclSuccess) return idle;
  if (call.comm->is_finalized)
    return Refuse(machine, "a communicator is used after it is finalised");
  if (call.comm->parent != nullptr && call.comm->parent->has_unjoined_job)
    return Refuse(machine, "a call overwrites the record of its parent's unjoined job");
  if (call.type < 0 || call.type >= ncclNumTypes) return Refuse(machine, "NCCL has no such type");
  const bool reduces = call.kind == NcclCall::kAllReduce || call.kind == NcclCall::kReduceScatter;
  if (reduces && call.type >= ncclFloat8e4m3)
    return Refuse(machine, "float8 is reduced only on sm_90");
  if (call.peer < 0 || call.peer >= call.comm->size)
    return Refuse(machine, "there is no such peer");
  if (Overlap(call.from, call.BytesRead(), call.to, call.BytesWritten()) && !IsInPlace(call)) {
    return Refuse(machine, "a collective's buffers overlap, but not as they must to be in place");
  }
  for (const NcclCall& other : group.calls) {
    if (other.comm != call.comm || other.stream != call.stream) {
      return Refuse(machine, "a group mixes communicators or streams, whose order is then NCCL's");
    }
    if (Overlap(call.to, call.BytesWritten(), other.to, other.BytesWritten()) ||
        Overlap(call.to, call.BytesWritten(), other.from, other.BytesRead()) ||
        Overlap(call.from, call.BytesRead(), other.to, other.BytesWritten())) {
      return Refuse(machine, "a call writes what another of its group uses");
    }
  }
  return ncclSuccess;
}

ncclResult_t Add(const char* name, NcclCall call) {
  NoteCall(name);
  ncclGroupStart();
  {
    const Machine::Access machine;
    if (call.comm != nullptr) call.stream = machine->StreamOf(call.stream, call.comm->device);
    const ncclResult_t checked =
        call.stream != nullptr ? CheckCall(machine, call) : ncclInvalidArgument;
    if (checked != ncclSuccess) {
      group.error = checked;
    } else if (call.count > 0 || !call.is_collective()) {
      Counts& counts = machine->counts(call.comm->device);
      counts.collectives += call.is_collective() ? 1 : 0;
      counts.sends += call.kind == NcclCall::kSend ? 1 : 0;
      call.comm->is_in_use = true;
      group.calls.push_back(call);
    }
  }
  const ncclResult_t error = group.error;
  const ncclResult_t ended = ncclGroupEnd();
  return error != ncclSuccess ? error : ended;
}

void Abort(const Machine::Access& machine, const std::vector<ncclComm_t>& comms) {
  for (ncclComm_t comm : comms) {
    if (comm->is_in_use) machine->Violate("a communicator is aborted while a thread is using it");
    *comm->is_aborted = true;
  }
  for (const ncclComm& comm : AllComms()) {
    for (int peer = 0; peer < comm.size && *comm.is_aborted && !comm.has_ended; ++peer) {
      for (const bool for_collectives : {true, false})
        comm.wires->wire(peer, comm.rank, for_collectives).is_receiver_aborted = true;
    }
  }
  for (ncclComm_t comm : comms) End(*machine, comm);
  for (const ncclComm& other : AllComms()) {
    if (other.device == comms.front()->device && !*other.is_aborted && HasKernels(other)) {
      machine->Violate("an abort would wait for the kernels of another communicator");
    }
  }
}

}  // namespace
}  // namespace dtensor::testing::gpu

using namespace dtensor::testing::gpu;

// NOLINTBEGIN(readability-identifier-naming): NCCL's names.
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "refused by the fake";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "see standard error"; }

ncclResult_t ncclGetVersion(int* version) {
  const char* given = std::getenv("FAKE_NCCL_VERSION");
  *version =
      given != nullptr ? static_cast<int>(std::strtol(given, nullptr, 10)) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  const std::string name = std::to_string(uint64_t{random()} << 32 | random());
  *id = {};
  name.copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Machine::Access machine;
  if (rank < 0 || rank >= size || size > Wires::kMostRanks || id.internal[0] == '\0') {
    return Refuse(machine, "a communicator's id, rank or size is not valid");
  }
  if (rank == 0) NoteCall("world of " + std::to_string(size));
  *comm = MakeComm(*machine, {id.internal, rank, size, Machine::CurrentDevice(),
                              config->blocking != 0, config->splitShare == 1});
  return StartJob(machine, *comm, [made = *comm] { return HaveAllCome(made); });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* result,
                           ncclConfig_t* config) {
  Machine::Access machine;
  if (const ncclResult_t idle = CheckIdle(machine, comm); idle != ncclSuccess) return idle;
  for (const ncclComm& other : AllComms()) {
    if (other.is_aborted == comm->is_aborted && HasKernels(other))
      return Refuse(machine, "a communicator is split while its kernels run");
  }
  NoteCall("ncclCommSplit");
  ++machine->counts(comm->device).splits;
  Wires::Member& self = comm->wires->member(comm->rank);
  const int number = self.splits + 1;
  self.colors[number % 2] = color;
  self.keys[number % 2] = key;
  self.splits = number;
  *result = nullptr;
  return StartJob(machine, comm,
                  [=, host = &*machine, kept = *config, child = ncclComm_t{}]() mutable {
                    if (child == nullptr) *result = child = MakeChild(*host, comm, number, kept);
                    if (child != nullptr) child->parent = comm;
                    return child != nullptr && HaveAllCome(child);
                  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  const Machine::Access machine;
  if (const ncclResult_t idle = CheckIdle(machine, comm); idle != ncclSuccess) return idle;
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Machine::Access machine;
  if (comm == nullptr || comm->has_ended)
    return Refuse(machine, "a communicator is used after its end");
  if (comm->job && std::exchange(comm->has_been_polled, true) && comm->job()) comm->job = nullptr;
  *state = comm->job ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Machine::Access machine;
  if (const ncclResult_t idle = CheckIdle(machine, comm); idle != ncclSuccess) return idle;
  NoteCall("ncclCommFinalize");
  comm->is_finalized = true;
  machine->DemandAll(comm->device);
  return StartJob(machine, comm, [comm] { return !HasKernels(*comm); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Machine::Access machine;
  if (const ncclResult_t idle = CheckIdle(machine, comm); idle != ncclSuccess) return idle;
  if (HasKernels(*comm))
    return Refuse(machine, "a communicator is destroyed while its kernels run");
  End(*machine, comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const Machine::Access machine;
    if (comm->has_ended) return Refuse(machine, "a communicator is used after its end");
  }
  ncclGroupStart();
  NoteCall("ncclCommAbort");
  group.aborted.push_back(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Machine::Access machine;
  if (group.depth == 0) return Refuse(machine, "a group ends that never began");
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (!ended.aborted.empty()) Abort(machine, ended.aborted);
  if (ended.calls.empty()) return ended.error;
  ncclComm_t comm = ended.calls.front().comm;
  comm->is_in_use = false;
  if (ended.error != ncclSuccess) return ended.error;
  // A non-blocking communicator connects on its own thread, where the wait holds nobody up.
  std::function<bool()> is_connected = Connect(ended.calls);
  return StartJob(machine, comm, [=, self = &*machine, calls = std::move(ended.calls)] {
    if (comm->is_blocking && !is_connected()) return false;
    self->Enqueue(calls.front().stream, MakeNcclKernel(*self, calls));
    return true;
  });
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Add(__func__, {NcclCall::kSend, from, nullptr, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Add(__func__, {NcclCall::kReceive, nullptr, to, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add(__func__, {NcclCall::kAllGather, from, to, count, type, ncclSum, 0, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return Add(__func__,
             {NcclCall::kReduceScatter, from, to, count, type, reduction, 0, comm, stream});
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return Add(__func__, {NcclCall::kAllReduce, from, to, count, type, reduction, 0, comm, stream});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add(__func__, {NcclCall::kBroadcast, from, to, count, type, ncclSum, root, comm, stream});
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

namespace dtensor::nccl {

void* FindFunction(const char* name) {
#define DT_NCCL_FAKE(name)                             \
  {                                                    \
    "nccl" #name, reinterpret_cast<void*>(&nccl##name) \
  }
  static const std::map<std::string_view, void*> functions = {
      DT_NCCL_FAKE(AllGather),
      DT_NCCL_FAKE(AllReduce),
      DT_NCCL_FAKE(Broadcast),
      DT_NCCL_FAKE(CommAbort),
      DT_NCCL_FAKE(CommCount),
      DT_NCCL_FAKE(CommDestroy),
      DT_NCCL_FAKE(CommFinalize),
      DT_NCCL_FAKE(CommGetAsyncError),
      DT_NCCL_FAKE(CommInitRankConfig),
      DT_NCCL_FAKE(CommSplit),
      DT_NCCL_FAKE(GetErrorString),
      DT_NCCL_FAKE(GetLastError),
      DT_NCCL_FAKE(GetUniqueId),
      DT_NCCL_FAKE(GetVersion),
      DT_NCCL_FAKE(GroupEnd),
      DT_NCCL_FAKE(GroupStart),
      DT_NCCL_FAKE(Recv),
      DT_NCCL_FAKE(ReduceScatter),
      DT_NCCL_FAKE(Send),
  };
  return functions.at(name);
}

}  // namespace dtensor::nccl
