#pragma once

#include <cstddef>
#include <cstdint>

#include "dtensor/checkpoint/internal/storage/elements.h"
#include "dtensor/tensor/box.h"

namespace dtensor::checkpoint {

// The elements that have other bits in two copies of a box.
struct Mismatch {
  // Both copies are packed.
  static Mismatch Find(const Box& box, const StoredType& type, const std::byte* first,
                       const std::byte* second);
  void Merge(const Mismatch& other);

  int64_t count = 0;
  Dims first_index = {};
  // 0 for a type that dtensor only carries.
  double largest = 0;
};

}  // namespace dtensor::checkpoint
