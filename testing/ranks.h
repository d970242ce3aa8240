#pragma once

#include <functional>

#include "dtensor/collectives/run_ranks.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {

using RankBody = std::function<void(World&)>;

inline constexpr RunOptions::Mode kBothModes[] = {RunOptions::Mode::kProcesses,
                                                  RunOptions::Mode::kThreads};

// Short deadlines, and the smallest pipes, so that every piped send wraps around.
RunOptions TestOptions(RunOptions::Mode mode = RunOptions::Mode::kThreads);

// Runs `body` on `count` ranks, and returns the world's first failure. A failed expectation on any
// rank, in a process too, fails the test.
absl::Status TryOnRanks(int count, const RankBody& body, const RunOptions& options);

// Runs `body` on `count` processes and then on as many threads, and expects the world to stay well.
void OnRanks(int count, const RankBody& body, RunOptions options = TestOptions());

}  // namespace dtensor::testing
