#pragma once

#include <cstdint>
#include <vector>

#include "dtensor/redistribute/plan.h"

namespace dtensor {

// The bytes that one stage moves, by rank and by host.
struct StageTraffic {
  void Add(const StageTraffic& other, int64_t times);
  int64_t Total() const;
  int64_t CrossHostTotal() const;

  // Lists may be shorter than the world; the rest is zero.
  std::vector<int64_t> sent_by_rank;
  std::vector<int64_t> received_by_rank;
  std::vector<int64_t> leaving_host;
  std::vector<int64_t> entering_host;
};

struct Traffic {
  // By the number of the stage, up to at least the last one used.
  std::vector<StageTraffic> stages;
  // Over all rounds.
  std::vector<int64_t> scratch_by_rank;
  // Meaningless if the target has a Partial.
  int64_t lower_bound = 0;
};

// Counts a plan exactly, without listing its transfers. Memory is in proportion to the ranks.
Traffic CountTraffic(const Plan& plan);

}  // namespace dtensor
