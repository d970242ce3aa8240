#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/paths.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

namespace checkpoint {
class RemoteFile;
}

// An open file whose errors name it. Reads don't move a position, so threads and forked ranks can
// share one. One that is opened for reading may be an S3 object.
class File {
 public:
  // Device, inode, size, and the times of change to its data and to its inode, which a writer can't
  // set back. Equal for links to one file, while it is not written. An object has hashes of its URL
  // and its etag.
  using Version = std::array<int64_t, 7>;

  // Fails unless that version is still at `path`.
  static absl::Status CheckUnchanged(const std::string& path, const Version& version);

  // Refuses anything but a regular file, or a link to one.
  static absl::StatusOr<File> OpenForReading(const std::string& path);
  // Creates it if need be, and keeps what it holds. Errors call it `shown_as`.
  static absl::StatusOr<File> OpenForWriting(const std::string& path, const std::string& shown_as,
                                             bool other_hosts_write_it = false,
                                             unsigned mode = 0666);
  // For reading and writing, in $TMPDIR. It has no name, so it ends with the process.
  static absl::StatusOr<File> CreateTemporary();
  static absl::StatusOr<File> CreateInMemory();
  // A file that appears at `path`, whole, only when it is committed. Until then it has no name
  // where the file system allows, so that a kill leaves nothing behind. A link is followed, and a
  // device or a pipe is written to, not replaced. It has the permissions of the file it replaces.
  static absl::StatusOr<File> CreatePending(const std::string& path);

  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)),
        path_(std::move(other.path_)),
        temporary_path_(std::exchange(other.temporary_path_, "")),
        version_(other.version_),
        is_stream_(other.is_stream_),
        remote_(std::move(other.remote_)) {}
  File& operator=(File&&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  // When it was opened for reading.
  int64_t size() const { return version_[2]; }
  const Version& version() const { return version_; }
  bool is_remote() const { return remote_ != nullptr; }
  // A hint that short reads will come around these offsets.
  void ExpectReadsAround(const std::vector<int64_t>& offsets) const;

  absl::Status Read(int64_t offset, int64_t bytes, void* destination) const;
  absl::StatusOr<std::string> ReadText(Range bytes) const;
  // The first `most` bytes, or all if there are fewer.
  absl::StatusOr<std::string> ReadStart(int64_t most) const {
    return ReadText({0, std::min(size(), most)});
  }
  absl::Status Write(int64_t offset, int64_t bytes, const void* data) const;
  absl::Status Append(const void* data, int64_t bytes);
  // Hints, which not every file system takes: to set space aside, and to start writing bytes out.
  void Reserve(int64_t bytes) const;
  void StartSyncing(int64_t offset, int64_t bytes) const;
  // A hint too: these bytes won't be read again.
  void Discard(Range bytes) const;
  // Shares the blocks of `source` until either is written. Only some file systems can.
  bool CloneFrom(const File& source) const;
  absl::Status Sync() const;
  absl::Status Close();
  // Syncs the file, and then replaces whatever is at its path.
  absl::Status Commit();

 private:
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  int descriptor_;
  std::string path_;
  std::string temporary_path_;
  Version version_ = {};
  bool is_stream_ = false;
  std::shared_ptr<const checkpoint::RemoteFile> remote_;
};

// From errno.
absl::Status WriteError(const std::string& path);
// Gives `path` the permissions and, if it may, the group of `model`, if that exists.
absl::Status CopyPermissions(const std::string& model, const std::string& path);
// So that the names in it last. Not every file system can.
void SyncFolder(const std::string& path);

}  // namespace dtensor
