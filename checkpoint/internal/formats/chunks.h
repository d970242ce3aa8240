#pragma once

#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"

namespace dtensor::checkpoint {

// The boxes of one tensor, as files have them.
struct Chunks {
  void Add(Box box, Part part, int file);
  // Gives `item`, which has its type and shape, these values. Fails unless they tile it.
  absl::Status Assemble(Item& item, const ExtentStore& store, PartMaps& maps) &&;

  std::vector<Box> boxes;
  std::vector<Part> parts;
  std::vector<int> files;
};

// `found` is what one of a DCP's chunks holds. Fails unless that is a tensor like this.
absl::StatusOr<Part> PartOfChunk(const std::vector<FileEntry>& found, const StoredType& type,
                                 const Shape& sizes);

// Adds what a file says of itself to what is known of the checkpoint.
void MergeMetadata(const FileListing& listing, Contents& contents);

}  // namespace dtensor::checkpoint
