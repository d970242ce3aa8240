#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/redistribute/plan.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Plans the tensors of a state dict. A model has thousands of tensors but few kinds, so those with
// the same shape, dtype and layouts share one plan.
class BatchPlanner {
 public:
  // `tensors` is how many the batch has, if that is known.
  explicit BatchPlanner(PlanOptions options, size_t tensors = 0) : options_(std::move(options)) {
    options_.may_save_messages &= tensors == 1;
  }

  absl::StatusOr<Plan> PlanFor(DimsView shape, DType dtype, const Layout& from, const Layout& to);

 private:
  struct Entry {
    Layout from;
    Layout to;
    Plan plan;
  };

  PlanOptions options_;
  std::unordered_multimap<uint64_t, Entry> plans_;
};

// Packs plans into shared rounds, as many together as the memory budget allows, so that small
// tensors share their synchronisations. It is the same on every rank.
struct RoundSchedule {
  static RoundSchedule Of(absl::Span<const Plan> plans);

  // For each plan. One with several rounds takes the following ones too.
  std::vector<int64_t> first_round;
  int64_t rounds = 1;
};

}  // namespace dtensor

#pragma GCC visibility pop
