#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "dtensor/collectives/internal/host/membership.h"
#include "dtensor/collectives/internal/nccl/comms.h"
#include "dtensor/collectives/internal/nccl/trailer_body.h"
#include "dtensor/mesh/hosts.h"
#include "dtensor/tensor/internal/cuda/cuda_gpu.h"

namespace dtensor::nccl {

// NCCL pairs up any two calls of equal size, and an aborted kernel sends garbage. Neither gives an
// error. So data that crosses hosts is followed by a trailer, which a kernel stamps before it goes
// and another judges when it has come. The host only enqueues them. Methods throw Error.
//
// The claim: by the time that wrong data can be used on a host, that host's Verdict is not sound.
// Whatever waits for the GPU reads the verdict afterwards. Wrong data comes about in four ways:
//
// - A local kernel is aborted. Its watchdog has marked the verdict first.
// - A peer made another call. A token hashes all the calls that the two have shared, so it differs.
// - A peer's host had wrong data, or aborted while it sent. By the claim, its verdict was marked
//   before its data's kernel ended. The stamp reads it after that, and sets kFailedBit.
// - The trailers' own kernel is aborted, and passes on stale words or none. Only the expected token
//   passes, which is new in every call, and in a group each member has its own.
//
// In the last three the judge marks the verdict. It runs on the stream of all NCCL calls, after
// each phase and each run of collectives on one communicator. Nothing that arrives in one of those
// is sent on within it, except by a collective, whose members all judge each other. So the mark
// comes before the data goes to any other rank, and before the call ends. The ranks of a host share
// the verdict, so calls between them need no trailers.
class Trailers {
 public:
  // One exchange of trailers, which can be run any number of times.
  struct Check {
    int comm = Comms::kWorld;
    int own_link = -1;
    int link_count = 0;
    Storage links = {};
    std::vector<Operation> operations = {};
  };

  // All its work is on `stream`, which must be current in every method.
  Trailers(const Membership& membership, const Hosts& hosts, Verdict& verdict, cuda::CudaGpu& gpu,
           Comms& comms, CudaStream stream);
  Trailers(const Trailers&) = delete;
  Trailers& operator=(const Trailers&) = delete;
  // Once the stream is idle.
  ~Trailers();

  // With those peers that are on other hosts, if any. `fingerprints` is by world rank.
  std::optional<Check> Between(const std::map<int, uint64_t>& fingerprints) const;
  // Among the members of a communicator, if they are on several hosts.
  std::optional<Check> Among(int comm, uint64_t fingerprint) const;

  void Run(const Check& check, std::string_view description, uint64_t subject_hash);

 private:
  bool IsRemote(int rank) const {
    return hosts_.HostOf(rank) != hosts_.HostOf(membership_.world_rank());
  }
  Check WithLinks(Check check, const std::vector<Link>& links) const;

  const Membership membership_;
  const Hosts hosts_;
  cuda::CudaGpu& gpu_;
  Comms& comms_;
  CudaStream stream_;
  // By world rank, and then by communicator.
  const Tensor histories_;
  const Tensor words_;
  Verdict& verdict_;
  Verdict* verdict_on_gpu_ = nullptr;
};

// The error that a GPU of this host has found, if any. It makes no CUDA call.
absl::Status StatusOf(Verdict& verdict);

}  // namespace dtensor::nccl
