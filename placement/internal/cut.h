#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "dtensor/placement/placement.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

// What a rank holds of one dim: runs of global indices, joined in order. None is empty, and no two
// neighbours touch.
using Segments = absl::InlinedVector<Range, 3>;

inline Segments WholeDim(int64_t length) { return length > 0 ? Segments{{0, length}} : Segments{}; }

int64_t TotalLength(const Segments& segments);

// One mesh axis cutting one dim.
struct Cut {
  // `shard` must outlive the cut.
  Cut(int axis, int64_t parts, const Shard& shard);

  // Checks the shard's options against each other and against the axis.
  absl::Status CheckOptions() const;
  // Whether it cuts as torch.chunk does, with no other option.
  bool is_plain() const { return *shard == Shard{shard->dim}; }
  // Whether CheckLength can fail.
  bool is_picky() const;
  absl::Status CheckLength(int64_t length) const;

  // What rank `index` of the axis keeps of `held`. With sections [4,4] over 2 ranks, index 1 keeps
  // 12:14 and 16:18 of 10:18. Both checks must have passed.
  Segments Apply(const Segments& held, int64_t index) const;

  friend bool operator==(const Cut& a, const Cut& b) {
    return a.axis == b.axis && *a.shard == *b.shard;
  }

  int axis;
  int64_t parts;
  const Shard* shard;
  // Where each of the shard's given sizes starts.
  std::vector<int64_t> starts;
};

}  // namespace dtensor
