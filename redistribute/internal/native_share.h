#pragma once

#include <optional>

#include "dtensor/redistribute/internal/pattern.h"
#include "dtensor/redistribute/internal/routed_hosts.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {

// An all-gather, reduce-scatter, all-reduce or all-to-all along one mesh axis. Router's routes are
// then a formula, so a rank's share needs no tilings, and takes time only for its own group.
struct NativeShare {
  static std::optional<NativeShare> Of(const BoundLayout& from, const BoundLayout& to,
                                       const Pattern& pattern, const RoutedHosts& routed,
                                       DType dtype, const PlanOptions& options);

  // As for one round. Returns false, having visited nothing, unless the rank's group has equal
  // shards, and equally many ranks on each of its hosts.
  bool Visit(const Plan& plan, int rank, absl::FunctionRef<void(const Transfer&)> visit) const;

  int axis;
  // The dims that the axis cuts before and after, or -1.
  int joined_dim;
  int cut_dim;
  // As routing sees them.
  Hosts hosts;
  int addend_count = 1;
  int64_t scratch_bound = 0;
};

}  // namespace dtensor
