#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/tensor_list.h"
#include "dtensor/redistribute/plan_report.h"
#include "dtensor/sync/subscriber.h"

#pragma GCC visibility push(default)

namespace dtensor {

// What one version costs when all of it travels. Bytes are summed over the subscriber's ranks.
struct LinkSummary {
  // Of the publisher's rank that has the most.
  int64_t snapshot_bytes = 0;
  // Of the subscriber's tensors.
  int64_t bytes_held = 0;
  int64_t bytes_from_publisher = 0;
  // What the subscriber's replicas pass on to each other.
  int64_t bytes_relayed = 0;
  int64_t max_rank_bytes_sent = 0;
  int64_t max_rank_bytes_received = 0;
  double publish_seconds = 0;
  double pull_seconds = 0;
  std::vector<std::string> warnings = {};
};

struct LinkAssumptions {
  // With it the jobs are on different hosts, of this many ranks each. Without, all are on one.
  std::optional<int64_t> ranks_per_host = std::nullopt;
  CostModel costs = {};
  // Counts only what this rank of the subscriber takes.
  std::optional<int> rank = std::nullopt;
};

// Plans a link with no running rank. `layouts` are the publisher's, one for each tensor, and the
// subscriber's options must have a layout. Each job numbers its ranks from 0.
absl::StatusOr<LinkSummary> SummariseLink(const std::vector<TensorDescription>& tensors,
                                          const std::vector<BoundLayout>& layouts,
                                          const SubscriberOptions& subscriber,
                                          const LinkAssumptions& assumptions = {});

}  // namespace dtensor

#pragma GCC visibility pop
