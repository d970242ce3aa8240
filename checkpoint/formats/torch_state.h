#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/formats/pickle.h"
#include "dtensor/checkpoint/models/contents.h"

namespace dtensor::checkpoint {

// An entry of what was given to torch.save. The item has no values.
struct SavedEntry {
  Item item;
  // A readable tensor is a strided view of a storage. Both numbers count its elements.
  std::string storage = {};
  int64_t offset = 0;
  Dims strides = {};
  // If it is the local tensor of a DTensor.
  std::optional<Shape> global_shape = std::nullopt;
};

// Nested dicts and lists give dotted names. One with no tensor inside is a single entry that is
// left out. A tensor that was saved by itself is called `root_name`.
absl::StatusOr<std::vector<SavedEntry>> FlattenSavedState(const Pickle& pickle,
                                                          const std::string& root_name);

// Of torch.float32 and the like, or of a storage class. Null if dtensor can't carry it.
const StoredType* TypeOfTorchGlobal(const Pickle::Value& global);

}  // namespace dtensor::checkpoint
