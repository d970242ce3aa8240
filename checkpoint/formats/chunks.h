#pragma once

#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/formats/file_entry.h"

namespace dtensor::checkpoint {

// The boxes of one tensor, as files have them.
struct Chunks {
  void Add(Box box, Part part, int file);
  // Gives `item`, which has its type and shape, these values. Fails unless they tile it.
  absl::Status Assemble(Item& item, const Store& store, PartMaps& maps) &&;

  std::vector<Box> boxes;
  std::vector<Part> parts;
  std::vector<int> files;
};

// Adds a safetensors file's own metadata to the checkpoint's.
void MergeMetadata(const FileListing& listing, Contents& contents);

}  // namespace dtensor::checkpoint
