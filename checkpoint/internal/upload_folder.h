#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "dtensor/base/internal/s3/objects.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/storage/staging.h"

namespace dtensor::checkpoint {

// What Staging is on a disk: makes a checkpoint appear on S3 whole or not at all, with one process
// in charge.
//
// Its files wait as unfinished multipart uploads, which no reader sees. A hidden folder beside it
// records them, so that a later run can go on with them or abort them. S3 has no rename, so Commit
// puts a marker in the folder, for which dtensor's readers refuse it. For other programs' sake it
// deletes the old index first, and writes the new one last.
class UploadFolder {
 public:
  // It changes nothing.
  static absl::Status CheckDestination(const std::string& destination,
                                       const Staging::Options& options);
  static std::string JournalUrl(const std::string& destination, int rank);

  // `options.files` are the URLs of the data files.
  UploadFolder(std::string destination, Staging::Options options);

  // Takes over what an earlier run of the job has left, or clears it, and uploads the companions.
  absl::Status Begin(const std::vector<Companion>& companions,
                     absl::FunctionRef<absl::Status()> on_block);
  bool has_resumed() const { return has_resumed_; }
  // One for each data file.
  const std::vector<s3::Upload>& uploads() const { return uploads_; }

  struct DataFile {
    std::vector<std::string> etags;
    int64_t bytes;
  };
  absl::Status Commit(const std::vector<DataFile>& files, const std::vector<Companion>& indexes);
  // Aborts the uploads, unless the old checkpoint is gone already, and only they can take its
  // place.
  void Abandon();

 private:
  enum class Stage : uint8_t { kUploading, kDeletingOld, kCompleting };
  struct Record {
    std::string job = {};
    Stage stage = Stage::kUploading;
    // The id of each upload, if it has one yet, by its URL.
    std::map<std::string, std::string> uploads = {};
    // The user's adapter, which can't be told from a checkpoint once the model beside it is gone.
    std::set<std::string> kept = {};
  };
  struct Waiting {
    s3::Upload upload;
    DataFile file = {};
    // Of one so small that it is simply put.
    std::string text = {};
    // Whether no old object can be at its URL.
    bool has_free_name = true;
  };

  absl::StatusOr<Record> ReadRecord() const;
  absl::Status WriteRecord() const;
  absl::Status CheckStillInCharge() const;
  absl::Status ClearRecords() const;
  absl::Status AbortUploads(const Record& of, bool keeps_data_files) const;
  absl::StatusOr<bool> CanResume(const Record& earlier) const;
  absl::Status CheckNothingIsLost(const std::vector<Companion>& companions) const;
  absl::StatusOr<Waiting> UploadCompanion(const Companion& companion,
                                          absl::FunctionRef<absl::Status()> on_block) const;
  absl::Status DeleteOld();
  static absl::Status Publish(const Waiting& waiting);

  const std::string destination_;
  const std::string hidden_;
  const Staging::Options options_;
  // Tells this run that another has taken over from it.
  std::string run_;
  bool has_resumed_ = false;
  Record record_;
  std::vector<s3::Upload> uploads_;
  std::vector<Waiting> companions_;
};

}  // namespace dtensor::checkpoint
