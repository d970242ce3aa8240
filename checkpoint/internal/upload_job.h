#pragma once

#include <memory>
#include <optional>

#include "dtensor/checkpoint/internal/upload_folder.h"
#include "dtensor/checkpoint/internal/upload_parts.h"
#include "dtensor/checkpoint/internal/workers.h"

namespace dtensor::checkpoint {

// Takes a laid-out checkpoint to S3: Begin, Upload and Commit. Each file is one rank's. Unless it
// is committed or kept, destroying it aborts the uploads.
class UploadJob {
 public:
  // `contents` are those of `output`.
  UploadJob(Workers workers, const Output& output, const Contents& contents,
            StreamingOptions streaming);
  ~UploadJob();

  // Collective. It calls `may_go_on` meanwhile, unless that is null.
  absl::Status Begin(Staging::Options options, const std::vector<Companion>& companions,
                     const std::function<absl::Status()>& may_go_on);
  // It doesn't touch the world.
  absl::Status Upload(const std::vector<int>& files, const StreamingOptions& streaming);
  // Collective. `own` is how this rank's Upload ended. `may_go_on` is asked as the last thing
  // before the destination changes.
  absl::Status Commit(const absl::Status& own, absl::FunctionRef<absl::Status()> may_go_on);

  // After Begin.
  Journal& journal() { return *journal_; }
  // Leaves the uploads, for the same job to go on with.
  void Keep() { is_kept_ = true; }
  // Only rank 0 knows.
  bool has_resumed() const { return folder_ && folder_->has_resumed(); }

 private:
  absl::Status ShareUploads();

  const Workers workers_;
  const Output& output_;
  const Contents& contents_;
  const StreamingOptions streaming_;
  UploadParts parts_;
  std::vector<s3::Upload> uploads_;
  std::unique_ptr<Journal> journal_;
  bool is_kept_ = false;
  // On rank 0.
  std::optional<UploadFolder> folder_;
};

}  // namespace dtensor::checkpoint
