#pragma once

#include <functional>

#include "dtensor/collectives/run_ranks.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {

using RankBody = std::function<void(World&)>;

inline constexpr RunOptions::Mode kBothModes[] = {RunOptions::Mode::kProcesses,
                                                  RunOptions::Mode::kThreads};

// Short deadlines, and the smallest rings, so that every buffered send wraps around.
RunOptions TestOptions(RunOptions::Mode mode = RunOptions::Mode::kThreads);

// The backend that a test program runs on: shared memory, unless one of testing/backends is linked.
struct TestBackend {
  static TestBackend& Current();

  Backend backend = Backend::kShm;
  // A sweep over ranks takes every n-th case.
  int sweep_stride = kSweepStride == 1 ? 1 : 11;
  // The most ranks that a test may ask for. At least 8.
  int most_ranks = 8;
  // For tests that wait for the deadline. The ranks must be able to join within it.
  std::chrono::milliseconds short_timeout = std::chrono::seconds(2);
  std::function<absl::Status(int count, const RankBody& body, const RunOptions& options)> run;
  // The ways worth trying: for shared memory, as processes and as threads.
  std::function<std::vector<RunOptions>(const RunOptions& options)> ways;
};

inline int SweepStride() { return TestBackend::Current().sweep_stride; }
inline std::vector<RunOptions> EveryWay(const RunOptions& options = TestOptions()) {
  return TestBackend::Current().ways(options);
}

// For TestBackend::ways. Unless the test has hosts of its own: every rank on its own host, and then
// two on each.
std::vector<RunOptions> OnSeveralHosts(const RunOptions& options);

inline bool HasNetwork(const World& world) {
  return world.backend() == Backend::kMpi || world.backend() == Backend::kUcx;
}

// How a call ended. On a GPU, one that was enqueued may still fail.
inline absl::Status Outcome(World& world, const absl::Status& returned) {
  return returned.ok() && world.backend() == Backend::kNccl ? world.Synchronize() : returned;
}

// RunRanks, with the expectations that fail in a rank's process brought back to the test.
absl::Status RunOnThisMachine(int count, const RankBody& body, const RunOptions& options);

// Runs `body` on `count` ranks, and returns the world's first failure. A failed expectation on any
// rank, in a process too, fails the test.
absl::Status TryOnRanks(int count, const RankBody& body, const RunOptions& options);

// Runs `body` on `count` ranks in each of the backend's ways, and expects the world to stay well.
void OnRanks(int count, const RankBody& body, const RunOptions& options = TestOptions());

}  // namespace dtensor::testing
