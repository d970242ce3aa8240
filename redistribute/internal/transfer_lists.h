#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/redistribute/internal/problem.h"
#include "dtensor/redistribute/transfer.h"

// The two consumers of routes that spell them out as transfers. The third counts: see traffic.h.
namespace dtensor {

void ListWholePlan(const Problem& problem, absl::FunctionRef<void(const Transfer&)> visit);

// What `rank` does in `cells`, which are pairs of a source tile and a target tile. Of every
// reduction, and of its way onward, it lists only the part for this round.
std::vector<Transfer> ListShare(const Problem& problem, absl::Span<const std::pair<int, int>> cells,
                                int rank, int64_t round, int64_t rounds);

}  // namespace dtensor
