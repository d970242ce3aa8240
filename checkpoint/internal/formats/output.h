#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/internal/storage/slab_writer.h"

namespace dtensor::checkpoint {

// Where a checkpoint is built, and where it will be.
struct OutputPlace {
  std::string staged;
  std::string destination;
  // Otherwise they are folders.
  bool is_file = false;
  bool hosts_share_files = false;
};

// A checkpoint that is laid out to the byte before any is written. So elements can be written in
// any order, by any thread or rank, and what frames them comes last, when their CRCs are known.
class Output {
 public:
  struct DataFile {
    std::string name;
    int64_t bytes = 0;
    // An earlier file that this is a clone of, or a hard link to.
    int same_as = -1;
    bool is_link = false;
    // The rank of the layouts that it is for.
    int rank = 0;
  };

  virtual ~Output() = default;

  // They have the same numbers in the store.
  const std::vector<DataFile>& files() const { return files_; }
  const ExtentStore& store() const { return store_; }
  const OutputPlace& place() const { return place_; }
  // One for each item.
  const std::vector<Destination>& destinations() const { return destinations_; }

  virtual bool has_checksums() const = 0;
  // Visits all of a file that isn't elements and that meets `bytes`. Of `checksums` it needs only
  // those of ExtentsFramedIn.
  using VisitFrame = absl::FunctionRef<absl::Status(int64_t offset, std::string_view text)>;
  virtual absl::Status ForEachFrame(int file, Range bytes, const Checksums& checksums,
                                    VisitFrame visit) const = 0;
  virtual std::vector<int> ExtentsFramedIn(int /*file*/, Range /*bytes*/) const { return {}; }
  // The files that describe the others.
  virtual std::vector<Companion> MakeIndex(const Checksums& checksums) const = 0;

 protected:
  // `items` must outlive it.
  Output(const std::vector<Item>& items, OutputPlace place)
      : items_(items), place_(std::move(place)), destinations_(items.size()) {}

  int AddFile(DataFile file) {
    const std::string suffix = place_.is_file ? "" : "/" + file.name;
    files_.push_back(std::move(file));
    return store_.files().Add(place_.staged + suffix, place_.destination + suffix);
  }

  const std::vector<Item>& items_;
  const OutputPlace place_;
  ExtentStore store_{place_.hosts_share_files ? FileSet::Mode::kWriteWithOtherHosts
                                              : FileSet::Mode::kWrite};
  PartMaps maps_;
  std::vector<DataFile> files_;
  std::vector<Destination> destinations_;
};

// `contents` must outlive these. All its items are readable tensors, except that DCP takes opaque
// ones too. Where layouts are given, they are the items' own.

// A file may pass `max_file_size` only if it has a single tensor.
absl::StatusOr<std::unique_ptr<Output>> LayOutHf(const Contents& contents, OutputPlace place,
                                                 int64_t max_file_size);
// What becomes of a file that is identical to an earlier one.
enum class Duplicates : uint8_t { kWritten, kCloned, kLinked };
absl::StatusOr<std::unique_ptr<Output>> LayOutRanks(const Contents& contents, OutputPlace place,
                                                    Duplicates duplicates);
// A chunk goes to the file of one of its holders. An item with no layout is one chunk.
absl::StatusOr<std::unique_ptr<Output>> LayOutDcp(const Contents& contents, OutputPlace place,
                                                  int64_t max_file_size);

// Whether dtensor wrote it, in any release.
bool IsOwnHfIndex(std::string_view text);
bool IsOwnDcpMetadata(std::string_view bytes);

}  // namespace dtensor::checkpoint
