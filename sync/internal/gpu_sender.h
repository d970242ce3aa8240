#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "dtensor/collectives/internal/gpu_link.h"
#include "dtensor/sync/internal/job.h"
#include "dtensor/sync/internal/server.h"

namespace dtensor::sync {

// Sends a trainer's own tensors to its subscribers' GPUs, through an NCCL communicator for each.
//
// NCCL's kernels wait for their peers, and one that a stopped subscriber left on the GPU would
// stall the training. So this works only inside a Publish that waits anyway, on its thread, and
// each send has ended or been aborted before that returns. A subscriber's rank asks for one
// message at a time and does nothing else until it has it, so no order of sends can deadlock.
class GpuSender {
 public:
  GpuSender(const Job& job, Server& server, Device gpu) : job_(job), server_(server), gpu_(gpu) {}

  // Answers this rank's requests for a while.
  void Serve(const Deadline& turn);
  // Collective. Opens the link that a subscriber has asked for, and ends one whose subscriber left.
  absl::Status UpdateLinks(const Deadline& deadline);

 private:
  struct Link {
    // Known to rank 0.
    Peer subscriber;
    // Null after a failure.
    std::unique_ptr<GpuLink> nccl = nullptr;
  };

  void Send(const Server::Asked& asked);
  Tensor Pack(Decoder& reads) const;

  const Job& job_;
  Server& server_;
  const Device gpu_;
  std::map<int64_t, Link> links_;
  int64_t links_made_ = 0;
  std::optional<Server::Asked> joining_;
};

}  // namespace dtensor::sync
