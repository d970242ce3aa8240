#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/storage/file_set.h"

namespace dtensor::checkpoint {

// A run of bytes in one file that holds elements, and is checksummed as one.
struct Extent {
  int file = -1;
  // Which name of the store errors give.
  int name = 0;
  int64_t offset = 0;
  int64_t length = 0;
  std::optional<uint32_t> crc = std::nullopt;
};

// What reading from a store costs.
struct SourceCosts {
  bool is_remote = false;
  // The most that its compressed chunks take in memory, where they are expanded.
  int64_t expanded_bytes = 0;
};

// The files of one checkpoint, and the extents in them. Once it is filled, it is thread-safe.
class ExtentStore {
 public:
  explicit ExtentStore(FileSet::Mode mode) : files_(mode) {}

  FileSet& files() { return files_; }
  const FileSet& files() const { return files_; }

  // Returns its index. `name` is that of its tensor, for messages.
  int AddExtent(int file, const std::string& name, Range bytes,
                std::optional<uint32_t> crc = std::nullopt);
  void SetCrc(int extent, uint32_t crc) { extents_[extent].crc = crc; }
  const Extent& extent(int index) const { return extents_[index]; }
  int extent_count() const { return static_cast<int>(extents_.size()); }

  // "tensor 'w'".
  std::string TensorOf(int extent) const;
  // The quoted path.
  std::string FileOf(int extent) const;

  // Offsets are from the extent's start. Errors name the tensor and the file.
  absl::Status Read(int extent, int64_t offset, int64_t bytes, void* destination) const;
  // `start_syncing` has the system begin to write the bytes out, so that the disk works meanwhile.
  absl::Status Write(int extent, int64_t offset, int64_t bytes, const void* data,
                     bool start_syncing) const;
  int64_t bytes_read() const { return bytes_read_; }

  SourceCosts costs() const { return {files_.is_remote(), expanded_bytes}; }

  int64_t expanded_bytes = 0;
  // Otherwise replicas are compared.
  bool takes_first_replica = false;
  // The bytes of an extent that belong to no tensor.
  std::map<int, std::vector<Range>> padding;

 private:
  FileSet files_;
  std::deque<Extent> extents_;
  std::map<std::string, int> index_of_name_;
  std::vector<std::string_view> names_;
  mutable std::atomic<int64_t> bytes_read_ = 0;
};

}  // namespace dtensor::checkpoint
