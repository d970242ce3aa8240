#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/placement/flat_offsets.h"
#include "dtensor/redistribute/plan.h"

#pragma GCC visibility push(default)

namespace dtensor {

// The links that a time estimate assumes. A step takes its latency, plus the time that its busiest
// rank or its busiest host needs, whichever is longer.
struct CostModel {
  double intra_host_latency_seconds = 2e-6;
  // Of one rank, in each direction.
  double intra_host_bytes_per_second = 10e9;
  double inter_host_latency_seconds = 10e-6;
  // Of one host, in each direction: 200 Gbit/s.
  double inter_host_bytes_per_second = 25e9;
};

// Bytes leave out what a rank keeps.
struct PlanSummary {
  // Summed over ranks.
  int64_t bytes_received = 0;
  // The least that any plan receives. There is none for a Partial target.
  std::optional<int64_t> lower_bound = 0;
  int64_t cross_host_bytes = 0;
  int64_t max_rank_bytes_sent = 0;
  int64_t max_rank_bytes_received = 0;
  // The most scratch memory that a rank needs at once.
  int64_t staging_bytes = 0;
  double estimated_seconds = 0;
};

// One collective of a plan.
struct Step {
  enum class Op : uint8_t { kLocal, kAllGather, kReduceScatter, kAllReduce, kAllToAllSingle };

  bool Includes(const Transfer& transfer) const {
    return transfer.from_rank != transfer.to_rank && transfer.stage >= first_stage &&
           transfer.stage <= last_stage;
  }

  Op op = Op::kLocal;
  // The mesh axes that it runs over; if it reduces, those of its addends. Empty for a copy
  // between two meshes.
  std::vector<std::string> axes;
  Stage first_stage = Stage::kFirstCopy;
  Stage last_stage = Stage::kFirstCopy;
  // Layouts as text. Between steps, S(*) is an axis over which the planner shares out elements.
  std::string before;
  std::string after;
  int64_t bytes_received = 0;
  int64_t cross_host_bytes = 0;
};

// "all_gather" and so on.
std::string_view ToString(Step::Op op);

// What a batch of plans does, for people and for files. Equal plans are counted once.
struct PlanReport {
  // Counts the plans' traffic, without listing their transfers.
  static absl::StatusOr<PlanReport> Create(absl::Span<const Plan> plans,
                                           const CostModel& costs = {});

  PlanSummary summary;
  // For each plan. One that moves nothing has a single local step.
  std::vector<std::vector<Step>> steps;
};

// Every transfer between ranks in one step. An all-reduce gives its reducing ones, then its copies.
void ForEachTransferOfStep(const Plan& plan, const Step& step,
                           absl::FunctionRef<void(const Transfer&)> visit);

// What `rank` sends and receives in a step, with one entry per rank of a world of `world_size`.
// Its own entry is what it keeps, which counts in the plan's first step that copies.
SplitSizes SplitSizesOf(absl::Span<const Transfer> transfers_of_rank, const Step& step, int rank,
                        int world_size);

}  // namespace dtensor

#pragma GCC visibility pop
