#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/storage/file.h"

namespace dtensor::checkpoint {

// Any number of files, of which only the most recently used stay open: a third of what the process
// may have.
class FileSet {
 public:
  enum class Mode : uint8_t { kRead, kWrite, kWriteWithOtherHosts };

  explicit FileSet(Mode mode);

  // Returns its index. `shown_as` names it in errors, if its path shouldn't.
  int Add(std::string path, std::string shown_as = {});
  // For a file that has no name to open it by. It stays open, and counts as unchanged.
  int Adopt(std::shared_ptr<File> file, std::string shown_as);
  int size() const { return static_cast<int>(members_.size()); }
  // Whether any is on S3.
  bool is_remote() const { return is_remote_; }
  const std::string& path(int index) const { return members_[index].path; }
  const std::string& shown_as(int index) const { return members_[index].shown_as; }

  // Thread-safe. A file for reading must still be what it was when it was first opened.
  absl::StatusOr<std::shared_ptr<const File>> Open(int index) const;
  bool WasOpened(int index) const {
    const std::scoped_lock lock(mutex_);
    return members_[index].version.has_value();
  }
  // How often Open has been called.
  int64_t uses() const;
  // Fails if a file for reading has been written, replaced or removed since it was first opened.
  // Only those are looked at that were used after the first `since` uses.
  absl::Status CheckUnchanged(int64_t since = 0) const;
  // Reports any error that closing a file has met so far: a network file system may report a failed
  // write only then.
  absl::Status CloseAll() const;

 private:
  struct Member {
    std::string path;
    std::string shown_as;
    std::optional<File::Version> version;
    std::shared_ptr<File> file;
    std::list<int>::iterator place;
    int64_t last_use = 0;
  };

  void CloseIdleFiles(size_t most_open) const;

  const Mode mode_;
  const size_t most_open_;
  bool is_remote_ = false;
  mutable std::mutex mutex_;
  mutable std::deque<Member> members_;
  mutable std::list<int> oldest_first_;
  mutable absl::Status closing_;
  mutable int64_t uses_ = 0;
};

}  // namespace dtensor::checkpoint
