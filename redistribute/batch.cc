#include "dtensor/redistribute/batch.h"

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"

namespace dtensor {

absl::StatusOr<Plan> BatchPlanner::PlanFor(DimsView shape, DType dtype, const Layout& from,
                                           const Layout& to) {
  const uint64_t hash = Hasher().Add(shape).Add(dtype).Add(from.hash()).Add(to.hash()).value();
  for (auto [found, end] = plans_.equal_range(hash); found != end; ++found) {
    const Entry& entry = found->second;
    if (entry.plan.from().shape() == shape && entry.plan.dtype() == dtype && entry.from == from &&
        entry.to == to) {
      return entry.plan;
    }
  }
  DT_ASSIGN_OR_RETURN(Plan plan, Plan::Create(shape, dtype, from, to, options_));
  plans_.emplace(hash, Entry{from, to, plan});
  return plan;
}

RoundSchedule RoundSchedule::Of(absl::Span<const Plan> plans) {
  RoundSchedule schedule;
  int64_t filled = 0;  // Scratch bytes of the last round.
  for (const Plan& plan : plans) {
    const int64_t scratch = plan.scratch_bytes_per_round();
    if (scratch == 0) {
      schedule.first_round.push_back(0);
      continue;
    }
    if (filled > 0 && filled + scratch > plan.options().memory_budget / 2) {
      ++schedule.rounds;
      filled = 0;
    }
    schedule.first_round.push_back(schedule.rounds - 1);
    schedule.rounds += plan.rounds() - 1;
    filled = plan.rounds() > 1 ? plan.options().memory_budget : filled + scratch;
  }
  return schedule;
}

}  // namespace dtensor
