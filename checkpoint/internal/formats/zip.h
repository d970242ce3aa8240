#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/storage/file.h"
#include "dtensor/tensor/box.h"

// The ZIP archives of torch.save: entries that aren't compressed, in one folder of any name. They
// are read and written in place, at any offset of a larger file, which no ZIP library offers.
namespace dtensor::checkpoint {

inline constexpr std::string_view kZipSignature = "PK\x03\x04";

class ZipArchive {
 public:
  struct Member {
    // In the file.
    Range bytes;
    // PyTorch can be told to write none.
    std::optional<uint32_t> crc;
  };

  // `file` must outlive it.
  static absl::StatusOr<ZipArchive> Open(const File& file, Range bytes);

  // Names are without the folder.
  bool Has(const std::string& name) const { return records_.contains(name); }
  // As the directory gives them, by name.
  std::map<std::string, uint32_t> Crcs() const;
  absl::StatusOr<Member> Find(const std::string& name) const;
  // Checks the CRC.
  absl::StatusOr<std::string> Read(const std::string& name) const;

 private:
  struct Record {
    uint64_t header_offset;
    uint64_t size;
    uint32_t crc;
    bool is_stored;
  };

  ZipArchive(const File& file, Range bytes) : file_(&file), bytes_(bytes) {}

  // Offsets are from the archive's start.
  absl::StatusOr<Range> Locate(uint64_t offset, uint64_t size) const;
  absl::StatusOr<std::string> ReadAt(uint64_t offset, uint64_t size) const;
  absl::StatusOr<std::string> ReadDirectory() const;

  const File* file_;
  Range bytes_;
  std::map<std::string, Record> records_;
};

// What goes before and after one large entry to make an archive of it and some small ones. Their
// sizes don't depend on `crc`. The large entry is aligned to 64 bytes.
struct ZipFrame {
  std::string before;
  std::string after;
};
ZipFrame FrameAsZip(const std::vector<std::pair<std::string, std::string>>& small,
                    const std::string& name, int64_t size, uint32_t crc);

}  // namespace dtensor::checkpoint
