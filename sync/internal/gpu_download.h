#pragma once

#include <memory>
#include <vector>

#include "dtensor/collectives/internal/gpu_link.h"
#include "dtensor/sync/internal/download.h"
#include "dtensor/sync/internal/job.h"

namespace dtensor::sync {

// As Download, for the targets whose elements come through NCCL from a GpuSender. What fits the
// memory is kept aside on the GPU until all has arrived.
class GpuDownload {
 public:
  // Collective. Whether every rank of both jobs has a GPU of its own, and the publisher sends.
  static absl::StatusOr<bool> IsPossible(const Job& job, const Manifest& manifest, Device gpu);

  // Takes from `targets` those on `gpu` that need no computing or quantising. Throws Error.
  GpuDownload(Download::Context context, const Job& job, Device gpu, std::vector<Target>& targets);

  // Collective. The first time, it joins the publisher's ranks.
  absl::Status Begin(const Grant& version);
  absl::StatusOr<bool> Receive(const Deadline& turn);
  void Commit();

 private:
  using Move = LinkPlan::Move;

  // A run of the moves.
  struct Batch {
    int rank;
    Range moves = {};
    int64_t bytes = 0;
  };

  void MakeBatches(int64_t most_bytes);
  absl::Status Join();
  absl::Status Ask(const Batch& batch);
  Tensor PlaceOf(const Move& move) const;
  void Write(const Batch& batch, const Tensor& message) const;

  const Download::Context context_;
  const Job& job_;
  const Device gpu_;
  std::vector<Target> targets_;
  std::vector<Move> moves_, zeros_;
  // They end with an empty one for each rank, whose reply says that its sends ended well.
  std::vector<Batch> batches_;
  bool keeps_aside_ = false;
  int64_t number_ = 0;
  std::unique_ptr<GpuLink> nccl_;

  Grant version_;
  size_t next_ = 0;
  std::vector<Tensor> kept_;
};

}  // namespace dtensor::sync
