#pragma once

#include <cstdint>

#include "dtensor/checkpoint/internal/storage/elements.h"

namespace dtensor::checkpoint {

// The most workspace that ReadStrided takes, for a file on a disk.
inline constexpr int64_t kReadBufferBytes = 256 << 10;

// Elements in an extent: the first is its element `start`. Strides are in elements, and not
// negative.
struct StoredBox {
  int extent;
  int64_t start;
  Dims sizes;
  Dims strides;
};

// From the first element of a box that isn't empty to just past its last.
int64_t SpanOf(DimsView sizes, DimsView strides);
// Whether no two indices name one element.
bool HasDistinctElements(DimsView sizes, DimsView strides);

// Reads straight into `to` where it can, and otherwise nearby runs together through a buffer.
absl::Status ReadStrided(const ExtentStore& store, const StoredBox& from, const View& to,
                         const Reading& reading);

}  // namespace dtensor::checkpoint
