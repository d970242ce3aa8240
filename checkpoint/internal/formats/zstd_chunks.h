#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"

namespace dtensor::checkpoint {

// The chunks of a DCP that PyTorch's ZStandard extension compressed. They can't be read at an
// offset, so each is expanded into a temporary file when it is first read, and its space is given
// back once all of it has been. From S3 that file is in memory, and keeps only the latest chunks.
class ZstdChunks {
 public:
  // `store` must outlive it, and all values from it.
  explicit ZstdChunks(ExtentStore& store);

  // The values of the chunk that is in `extent`.
  SharedValues ValuesOf(int extent, const Item& tensor, const Shape& sizes);

  // Expands an entry that is not a tensor at once, into a file of the store.
  struct Expanded {
    int file;
    Range bytes;
  };
  absl::StatusOr<Expanded> ExpandEntry(int extent);

 private:
  class Scratch;
  class Chunk;

  ExtentStore& store_;
  const std::shared_ptr<Scratch> scratch_;
  int entries_file_ = -1;
  int64_t entries_end_ = 0;
};

}  // namespace dtensor::checkpoint
