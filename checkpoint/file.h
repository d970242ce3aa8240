#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace dtensor {

// An open file whose errors name it. Reads don't move a position, so threads and forked ranks can
// share one.
class File {
 public:
  // Refuses anything but a regular file, or a link to one.
  static absl::StatusOr<File> OpenForReading(const std::string& path);
  // A file that appears at `path`, whole, only when it is committed. Until then it has no name
  // where the file system allows, so that a kill leaves nothing behind. A link is followed, and a
  // device or a pipe is written to, not replaced.
  static absl::StatusOr<File> CreatePending(const std::string& path);

  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)),
        path_(std::move(other.path_)),
        temporary_path_(std::exchange(other.temporary_path_, "")),
        size_(other.size_),
        is_stream_(other.is_stream_) {}
  File& operator=(File&&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  // When it was opened.
  int64_t size() const { return size_; }

  absl::Status Read(int64_t offset, int64_t bytes, void* destination) const;
  absl::Status Append(const void* data, int64_t bytes);
  // Syncs the file, and then replaces whatever is at its path.
  absl::Status Commit();

 private:
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  int descriptor_;
  std::string path_;
  std::string temporary_path_;
  int64_t size_ = 0;
  bool is_stream_ = false;
};

}  // namespace dtensor
