#pragma once

#include <cstdint>

#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/reduction.h"

namespace dtensor::nccl {

// A place in one of the buffers of a call, whose addresses are known only when it runs.
struct Address {
  int base = 0;
  int64_t offset = 0;
};

// One call of NCCL.
struct Operation {
  enum Kind : uint8_t { kSend, kReceive, kAllGather, kReduceScatter, kAllReduce, kBroadcast };

  Kind kind;
  Address from = {};
  Address to = {};
  // What NCCL calls the count: for an all-gather or a reduce-scatter, that of one rank's part.
  int64_t count = 0;
  // Whatever is not reduced moves as bytes.
  DType dtype = DType::kU8;
  Reduction reduction = Reduction::kSum;
  // Or the root. A rank of the communicator.
  int peer = 0;
};

}  // namespace dtensor::nccl
