#pragma once

#include <vector>

#include "dtensor/collectives/internal/nccl/comms.h"
#include "dtensor/collectives/internal/nccl/trailers.h"
#include "dtensor/collectives/internal/transport.h"
#include "dtensor/tensor/internal/cuda/batch.h"

namespace dtensor::nccl {

// An exchange as kernels and NCCL groups, for tensors with given strides at any address. Which NCCL
// calls it makes never depends on the strides, which the other ranks don't know.
struct Program {
  // A call's bases are the two staging buffers, which steps use in turn, and then its inputs, its
  // outputs and its scratch tensors.
  static constexpr int kStagingBuffers = 2;

  struct Step {
    cuda::Batch pack;
    int comm = Comms::kWorld;
    std::vector<Operation> operations;
    // They follow the operations, and vouch for all since the last.
    std::vector<Trailers::Check> checks;
    // It also reduces, and copies what stays on this rank.
    cuda::Batch unpack;
    // Whether it must not start before the step before it is unpacked.
    bool depends_on_previous = false;
  };

  // `trailers` is null if the world has one host. Throws Error.
  static Program Compile(const Exchange& exchange, const BoundTensors& tensors, int rank,
                         const Comms& comms, const Trailers* trailers, int64_t round_bytes);

  std::vector<Step> steps;
  int64_t staging_bytes[kStagingBuffers] = {};
  // The tasks of all the batches.
  std::vector<std::byte> table;
};

// Whether NCCL has the collective for its dtype. Every rank of the call gets the same answer.
bool NcclHas(const Exchange& exchange, const Exchange::Collective& collective);

}  // namespace dtensor::nccl
