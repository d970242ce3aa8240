#pragma once

#include <cstdint>

#include "dtensor/redistribute/internal/routed_hosts.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// How a small collective between hosts saves messages, which take more of its time than its bytes.
struct ShortRoute {
  enum Kind : uint8_t {
    kNone,
    // Each rank of an all-reduce reads every addend.
    kOneStep,
    // The ranks stand in rows of `width`. Each talks first to its row, and then to its column.
    kGrid
  };

  // The quickest by an estimate of time. `problem` has all else that routing needs.
  static ShortRoute For(const Problem& problem, DType dtype, const PlanOptions& options);
  // Whether For may find one, where the largest local tensor has `bytes`.
  static bool IsPossible(const Pattern& pattern, const RoutedHosts& hosts, int64_t bytes,
                         const PlanOptions& options);

  Kind kind = kNone;
  int width = 0;
};

}  // namespace dtensor
