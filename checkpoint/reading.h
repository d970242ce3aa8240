#pragma once

#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/models/contents.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/checkpoint/storage/streamer.h"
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
  // False if another rank tallies the same bytes.
  bool counts = true;
};
// Reads one replica of each. `tally` may be null.
absl::Status FillTensors(const std::vector<Fill>& fills, Tally* tally, StreamingOptions options);

absl::StatusOr<const Item*> FindReadable(const Contents& contents, std::string_view name);
// The first item's problem.
absl::Status CheckReadable(const Contents& contents);
// Fails, or warns, if the caller gave a layout and the checkpoint is not bare rank files.
absl::Status CheckLayoutWasNeeded(const OpenOptions& options, Contents& contents);

}  // namespace dtensor::checkpoint
