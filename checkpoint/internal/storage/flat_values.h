#pragma once

#include <cstdint>
#include <vector>

#include "dtensor/checkpoint/internal/storage/elements.h"

namespace dtensor::checkpoint {

// A run of a tensor's row-major elements, which lies in an extent from its element `start`.
struct FlatRun {
  int extent;
  int64_t start;
  int64_t length;
};

// The runs follow each other, and make the whole tensor. `counts` is as for a Part.
SharedValues MakeFlatValues(const ExtentStore& store, Shape shape, std::vector<FlatRun> runs,
                            bool counts);

}  // namespace dtensor::checkpoint
