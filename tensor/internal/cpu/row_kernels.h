#pragma once

#include <cstddef>
#include <cstdint>

#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/reduction.h"

namespace dtensor::cpu {

// A shorter row is mostly partial cache lines, which streaming stores write slowly.
inline constexpr int64_t kShortestStreamedRow = 256;

// `count` rows of `length` contiguous elements, in one destination and one or more sources.
// Strides are in bytes. A reduction's source may be the destination itself, but may not otherwise
// overlap it.
struct Rows {
  DType dtype;
  int64_t count;
  int64_t length;
  std::byte* destination;
  int64_t destination_stride;
  int source_count;
  const std::byte* const* sources;
  const int64_t* source_strides;
  // Writes around the cache. Call FinishStreaming before another thread reads the result.
  bool stream;
  // The sources go on after these rows.
  bool is_part_of_more = false;
};

void CopyRows(const Rows& rows);

// Combines the sources in order, rounding once. Avg is a sum that is then divided by `divisor`.
void ReduceRows(const Rows& rows, Reduction reduction, int64_t divisor);

void FinishStreaming();

}  // namespace dtensor::cpu
