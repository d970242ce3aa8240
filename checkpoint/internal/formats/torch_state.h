#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/internal/formats/pickle.h"
#include "dtensor/checkpoint/internal/formats/saved_shards.h"

namespace dtensor::checkpoint {

// An entry of what was given to torch.save. The item has values only if they lie in the pickle.
struct SavedEntry {
  Item item;
  // A readable tensor is a strided view of a storage. Both numbers count its elements.
  std::string storage = {};
  int64_t offset = 0;
  Dims strides = {};
  // If it is one rank's part of a tensor.
  std::shared_ptr<const SavedShard> shard = nullptr;
  // What Megatron's "args" or DeepSpeed's "mp_world_size" says, if it is one of them.
  int64_t model_parallel_size = 1;
  // If it is not a tensor.
  std::optional<Pickle::Value> other = std::nullopt;
};

// Nested dicts and lists give dotted names. One with no tensor inside is a single entry that is
// left out. A ShardedTensor gives an entry for each local shard. A tensor that was saved by itself
// is called `root_name`.
absl::StatusOr<std::vector<SavedEntry>> FlattenSavedState(const Pickle& pickle,
                                                          const std::string& root_name);

// Of torch.float32 and the like, or of a storage class. Null if dtensor can't carry it.
const StoredType* TypeOfTorchGlobal(const Pickle::Value& global);

}  // namespace dtensor::checkpoint
