#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "dtensor/models/box_map.h"
#include "dtensor/models/internal/workspace.h"
#include "dtensor/tensor/box.h"

namespace dtensor::checkpoint {
class Checksums;
}

namespace dtensor::models {

// How many elements lie from the start of `outer` to the start of `inner`.
inline int64_t DistanceTo(const Box& inner, const Box& outer, DimsView strides) {
  int64_t distance = 0;
  for (int dim = 0; dim < inner.ndim(); ++dim) {
    distance += (inner.offsets[dim] - outer.offsets[dim]) * strides[dim];
  }
  return distance;
}

// Memory for the elements of a box. Strides are in elements.
struct View {
  static View Packed(std::byte* data, const Box& box, int64_t element_bytes) {
    return {data, ContiguousStrides(box.sizes), element_bytes};
  }
  // The part for `inner`, if this is for `outer`.
  View Part(const Box& inner, const Box& outer) const {
    return {data + DistanceTo(inner, outer, strides) * element_bytes, strides, element_bytes};
  }
  void CopyFrom(const View& source, DimsView sizes) const;

  std::byte* data;
  Dims strides;
  int64_t element_bytes;
};

// What one thread brings to a read.
struct Reading {
  Workspace& workspace;
  // For values in files, which are not checked without it.
  checkpoint::Checksums* checksums = nullptr;
  // False if another rank adds these same bytes to the checksums.
  bool counts = true;
  // Otherwise only the first replica is read.
  bool compares_replicas = true;
  // Of values that change, as a publisher's do. What was kept of another version is of no use.
  int64_t version = 0;
};

// A tensor's values, read on demand: from files, or through a transform of other values.
class Values {
 public:
  // What decides the size of the slabs that a tensor is best read in.
  struct Hints {
    // Of the workspace that a read takes, per element.
    int64_t scratch_bytes = 0;
    // How many separate runs of bytes a slab of whole rows comes from.
    int64_t runs = 1;
    // Slabs should be a multiple of this many rows.
    int64_t row_unit = 1;
    // How many transforms a read goes through.
    int64_t depth = 0;
  };

  virtual ~Values() = default;

  // `box` is inside the tensor and not empty. Thread-safe.
  virtual absl::Status Read(const Box& box, const View& to, const Reading& reading) const = 0;
  virtual Hints hints() const = 0;
  // From the numbered sources of its model. Null if it has none, and for what no map can say.
  virtual const BoxMap* map() const { return nullptr; }
};

using SharedValues = std::shared_ptr<const Values>;

// Values that lie in `bytes` with these strides.
SharedValues MakeMemoryValues(std::string bytes, Dims strides);

}  // namespace dtensor::models
