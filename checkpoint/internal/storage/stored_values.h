#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "dtensor/checkpoint/internal/storage/elements.h"

namespace dtensor::checkpoint {

// One part of a tensor, in an extent that is known to be long enough.
struct Part {
  // Negative for a part that is never read: one that is empty, or is another part's very bytes.
  int extent = -1;
  // False if another part, or this one itself, names some of its bytes a second time.
  bool counts = true;
  // In elements.
  int64_t start = 0;
  // Row-major if null.
  std::shared_ptr<const Dims> strides = nullptr;
  // For a part whose elements must be decoded. Its extent then only names it in errors.
  SharedValues decoded = nullptr;
};

// Values that lie in a store, which must outlive them. Reading any of them also has the extents
// `also_checked` checked.
std::shared_ptr<const Values> MakeStoredValues(const ExtentStore& store, const StoredType& type,
                                               std::shared_ptr<const PartMap> map,
                                               std::vector<Part> parts,
                                               std::vector<int> also_checked = {});

}  // namespace dtensor::checkpoint
