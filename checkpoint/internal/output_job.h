#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/storage/staging.h"
#include "dtensor/checkpoint/internal/workers.h"

namespace dtensor::checkpoint {

// Takes a laid-out checkpoint to disk: Begin, write every element through writer(), FinishFiles and
// Commit. Unless it is committed, destroying it leaves nothing.
class OutputJob {
 public:
  OutputJob(Workers workers, std::unique_ptr<Output> output, std::vector<Companion> companions,
            bool sync);

  const Output& output() const { return *output_; }
  const std::vector<Companion>& companions() const { return companions_; }
  Checksums& checksums() { return checksums_; }
  SlabWriter writer(Checksums& sums) const {
    return {output_->store(), output_->has_checksums() ? &sums : nullptr, sync_};
  }
  // Leaves the unfinished files, for the same job to go on with.
  void Keep() const {
    if (staging_ != nullptr) staging_->Keep();
  }
  // Only rank 0 knows.
  bool has_resumed() const { return staging_ != nullptr && staging_->has_resumed(); }

  // Of all the files. Links take none.
  int64_t BytesNeeded() const;
  // Names the first file and tensor that wouldn't fit.
  absl::Status CheckSpace() const;

  // Collective. It copies the companions, and meanwhile calls `may_go_on`, unless that is null.
  absl::Status Begin(Staging::Options options, const std::function<absl::Status()>& may_go_on);
  // Frames the files that are this rank's to frame, and syncs all that it wrote to.
  absl::Status FinishFiles(absl::FunctionRef<bool(int file)> is_own);
  // Collective. `own` is how this rank's writing ended. `may_go_on` is asked when all is on the
  // disk, as the last thing before the destination changes.
  absl::Status Commit(const absl::Status& own, absl::FunctionRef<absl::Status()> may_go_on);

 private:
  using OnBlock = absl::FunctionRef<absl::Status()>;

  absl::Status Prepare(Staging::Options options, OnBlock on_block);
  absl::Status WriteCompanion(const Companion& companion, OnBlock on_block) const;
  absl::Status WriteDuplicatesAndIndex(OnBlock on_block) const;

  const Workers workers_;
  const std::unique_ptr<Output> output_;
  const std::vector<Companion> companions_;
  const bool sync_;
  Checksums checksums_;
  // Kept, since finding it makes the whole index.
  mutable int64_t bytes_needed_ = 0;
  // On rank 0.
  std::unique_ptr<Staging> staging_;
};

}  // namespace dtensor::checkpoint
