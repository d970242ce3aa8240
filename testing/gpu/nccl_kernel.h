#pragma once

#include <nccl.h>

#include <memory>
#include <vector>

#include "dtensor/testing/gpu/machine.h"
#include "dtensor/testing/gpu/wires.h"

// NOLINTNEXTLINE(readability-identifier-naming): NCCL's name.
struct ncclComm {
  std::string name;
  int rank;
  int size;
  int device;
  bool is_blocking;
  bool shares_with_splits;
  // One flag for a parent and the splits that it shares with.
  std::shared_ptr<bool> is_aborted = std::make_shared<bool>(false);
  std::shared_ptr<dtensor::testing::gpu::Wires> wires = nullptr;

  // What its last call has left to do. It is tried at each poll but the first.
  std::function<bool()> job = nullptr;
  bool has_been_polled = false;
  // Until NCCL 2.26, only the next call on it joins that job's thread, and a poll doesn't.
  bool has_unjoined_job = false;
  const ncclComm* parent = nullptr;
  ncclResult_t error = ncclSuccess;
  // Whether a thread has it in an open group, or is inside a blocking call on it.
  bool is_in_use = false;
  bool is_finalized = false;
  // Aborted or destroyed.
  bool has_ended = false;
  uint64_t kernels_launched = 0;
  uint64_t kernels_ended = 0;
};

namespace dtensor::testing::gpu {

struct NcclCall {
  enum Kind : uint8_t { kSend, kReceive, kAllGather, kReduceScatter, kAllReduce, kBroadcast };

  bool is_collective() const { return kind > kReceive; }
  int64_t part_bytes() const;
  // Of this rank's buffers.
  int64_t BytesRead() const;
  int64_t BytesWritten() const;

  Kind kind;
  const void* from;
  void* to;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction;
  // Or the root.
  int peer;
  ncclComm_t comm;
  CUstream_st* stream;
};

// Begins to connect the wires that one group's calls use. The result says whether their other
// ends have too.
std::function<bool()> Connect(const std::vector<NcclCall>& calls);

// The kernel for one group's calls on one communicator.
Work MakeNcclKernel(Machine& machine, std::vector<NcclCall> calls);

}  // namespace dtensor::testing::gpu
