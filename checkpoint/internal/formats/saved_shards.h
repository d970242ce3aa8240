#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/pickle.h"
#include "dtensor/models/internal/layout_chooser.h"

// What a DTensor or a ShardedTensor that one rank gave to torch.save says of its layout.
namespace dtensor::checkpoint {

struct SavedShard {
  struct Axis {
    std::string name;
    int64_t size;
    // Empty for Replicate.
    std::optional<int64_t> dim = std::nullopt;
    // Of a _StridedShard.
    int64_t split_factor = 1;

    friend bool operator==(const Axis&, const Axis&) = default;
  };

  // `spec` is a DTensorSpec, of any version of PyTorch from 2.1.
  static SavedShard OfDTensor(Shape global_shape, const Pickle::Value& spec);

  Shape global_shape;
  bool is_partial = false;
  // Of a DTensor. Empty if its spec is not understood.
  std::vector<Axis> axes = {};
  Dims coordinates = {};
  // The axes that the spec says to cut by, in that order.
  Dims order = {};
  // The rank's place along the pipeline axis of the mesh that this one was taken from.
  int64_t stage = 0;
  int64_t stages = 1;
  // Of a ShardedTensor. A rank may have any number of its shards, and with none it has no offsets.
  bool is_sharded_tensor = false;
  std::optional<Dims> offsets = std::nullopt;
};

// By rank.
using SavedShards = std::map<int, std::shared_ptr<const SavedShard>>;

// The layout of a DTensor whose spec is understood. Fails if a rank's shard is missing.
absl::StatusOr<BoundLayout> LayoutOfDTensor(const SavedShards& shards, const LocalShapes& locals);

}  // namespace dtensor::checkpoint
