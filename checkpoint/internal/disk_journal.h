#pragma once

#include <chrono>
#include <string>

#include "dtensor/checkpoint/internal/journal.h"

namespace dtensor::checkpoint {

// Keeps a Journal beside a staged checkpoint. Bytes that are only in the page cache outlive a kill
// but not their host, so a journal holds only until that restarts. With `syncs`, the files are
// synced every half minute, with a second journal that holds anywhere.
class DiskJournal {
 public:
  DiskJournal(std::string path, const FileSet& files, bool syncs);

  void Restore(Journal& journal) const;
  absl::Status Save(const std::string& text);

 private:
  const std::string synced_path_;
  const std::string path_;
  const FileSet& files_;
  std::chrono::steady_clock::time_point next_sync_;
};

// Those that this process has opened.
absl::Status SyncFiles(const FileSet& files);

}  // namespace dtensor::checkpoint
