#pragma once

#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/internal/storage/streamer.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/tensor/tensor.h"

// Reading items, for all that does so.
namespace dtensor::checkpoint {

// For a visitor that takes `buffers` of a slab's size, and reads the item.
Stream StreamOf(const Item& item, const Box& box, int buffers);

// A box of an item, and the tensor that gets it: of the box's sizes, on any device.
struct Fill {
  const Item* item;
  Box box;
  Tensor to;
  // False if another rank adds up the same bytes.
  bool counts = true;
};
// With no `checksums` it reads one replica of each, and checks no checksum.
absl::Status FillTensors(const Contents& contents, const std::vector<Fill>& fills,
                         Checksums* checksums, StreamingOptions options);

// `status`, unless a file has changed since it was opened, which explains any other failure.
absl::Status UnlessChanged(const Contents& contents, const absl::Status& status);

// Fails unless a Tensor can hold it.
absl::Status CheckHasDType(const Item& item);
absl::StatusOr<const Item*> FindReadable(const Contents& contents, std::string_view name);
// The first tensor's problem.
absl::Status CheckReadable(const Contents& contents);
// Fails if the caller gave a layout that contradicts what the checkpoint records.
absl::Status CheckLayoutWasNeeded(const OpenOptions& options, const Contents& contents);

}  // namespace dtensor::checkpoint
