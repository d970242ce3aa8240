#pragma once

#include <memory>
#include <vector>

#include "dtensor/checkpoint/internal/storage/elements.h"

namespace dtensor::checkpoint {

// Where one tensor is written.
struct Destination {
  std::shared_ptr<const PartMap> map;
  // One for each part. Negative if the part is not written.
  std::vector<int> extents;
};

// Writes slabs of tensors into all the parts that hold them. Thread-safe.
struct SlabWriter {
  // `slab` is a run of the row-major elements of the tensor, or of its one part that it meets. It
  // takes up to the slab's size in workspace.
  absl::Status Write(const Destination& destination, const Box& slab, const View& values,
                     Workspace& workspace) const;

  const ExtentStore& store;
  // Null if the format has no checksums.
  Checksums* checksums;
  bool start_syncing;
};

}  // namespace dtensor::checkpoint
