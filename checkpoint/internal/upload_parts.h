#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/journal.h"
#include "dtensor/checkpoint/options.h"

namespace dtensor::checkpoint {

// The size of all but the last part of an object.
int64_t PartBytesFor(int64_t object_bytes);

// Makes an output's files as the parts of multipart uploads. A part can't be written to twice, so
// this goes the other way than a SlabWriter: each part reads the boxes that it holds.
class UploadParts {
 public:
  // `items` are those of `output`.
  UploadParts(const Output& output, const std::vector<Item>& items);

  // The parts of all the files have one numbering.
  Range PartsOf(int file) const { return {first_parts_[file], first_parts_[file + 1]}; }
  // Fails unless they can be made within the budget.
  absl::StatusOr<int> ThreadsFor(const StreamingOptions& options, SourceCosts source) const;

  // Sends the parts of `files` that `journal` lacks, to the upload of each file, and notes their
  // etags there.
  absl::Status Run(const std::vector<int>& files, const std::vector<s3::Upload>& uploads,
                   const ExtentStore& source, Journal& journal, const StreamingOptions& options);

 private:
  // What an extent holds.
  struct Held {
    size_t item = 0;
    int part = 0;
  };
  struct Task {
    int file;
    int64_t number;
    Range bytes;
  };

  Range BytesOf(int file, int64_t number) const;
  absl::Status ReadElements(int extent, Range elements, std::byte* to, Reading reading) const;
  absl::Status Fill(const Task& task, char* buffer, Workspace& workspace, Checksums& reads,
                    Checksums& writes) const;
  absl::Status Frame(const Task& task, char* buffer);
  template <typename Change>
  void Signal(Change change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_all();
  }

  const Output& output_;
  const std::vector<Item>& items_;
  std::vector<int64_t> first_parts_ = {0};
  std::vector<Held> held_;
  // By their offsets.
  std::vector<std::vector<int>> extents_of_files_;
  int64_t run_bytes_ = 0;

  // A frame needs the CRC of its whole extent, which other parts may hold.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> is_filled_;
  Checksums filled_;
  bool has_failed_ = false;
};

}  // namespace dtensor::checkpoint
