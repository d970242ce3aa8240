#include "dtensor/testing/ranks.h"

#include <sys/mman.h>

#include <atomic>

namespace dtensor::testing {

RunOptions TestOptions(RunOptions::Mode mode) {
  return {.mode = mode, .world = {.timeout = std::chrono::seconds(60), .pipe_bytes = 256}};
}

absl::Status TryOnRanks(int count, const RankBody& body, const RunOptions& options) {
  // A forked rank prints its own failures, but only this flag brings them back to the test.
  void* shared = mmap(nullptr, sizeof(std::atomic<bool>), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto* process_failed = new (shared) std::atomic<bool>(false);
  const bool watches =
      options.mode == RunOptions::Mode::kProcesses && !::testing::Test::HasFailure();
  absl::Status status = RunRanks(
      count,
      [&](World& world) {
        SCOPED_TRACE(::testing::Message() << "rank " << world.rank() << " of " << count);
        const std::shared_ptr<void> report(nullptr, [&](void*) {
          if (watches && ::testing::Test::HasFailure()) *process_failed = true;
        });
        body(world);
      },
      options);
  EXPECT_FALSE(*process_failed) << "an expectation failed in a rank's process; see above";
  munmap(shared, sizeof(std::atomic<bool>));
  return status;
}

void OnRanks(int count, const RankBody& body, RunOptions options) {
  for (const RunOptions::Mode mode : kBothModes) {
    options.mode = mode;
    EXPECT_OK(TryOnRanks(count, body, options))
        << (mode == RunOptions::Mode::kThreads ? "as threads" : "as processes");
  }
}

}  // namespace dtensor::testing
