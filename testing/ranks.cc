#include "dtensor/testing/ranks.h"

#include <sys/mman.h>

#include <atomic>

namespace dtensor::testing {

RunOptions TestOptions(RunOptions::Mode mode) {
  return {.mode = mode, .world = {.timeout = std::chrono::seconds(60), .pipe_bytes = 256}};
}

TestBackend& TestBackend::Current() {
  static TestBackend current{.run = RunOnThisMachine, .ways = [](const RunOptions& options) {
                               std::vector<RunOptions> ways(2, options);
                               for (size_t i = 0; i < ways.size(); ++i)
                                 ways[i].mode = kBothModes[i];
                               return ways;
                             }};
  return current;
}

std::vector<RunOptions> OnSeveralHosts(const RunOptions& options) {
  const Hosts& hosts = options.world.hosts;
  if (hosts.ranks_per_host() != 0 || !hosts.list().empty()) return {options};
  std::vector<RunOptions> ways(2, options);
  for (int i = 0; i < 2; ++i) ways[i].world.hosts = *Hosts::WithRanksPerHost(i + 1);
  return ways;
}

absl::Status RunOnThisMachine(int count, const RankBody& body, const RunOptions& options) {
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

absl::Status TryOnRanks(int count, const RankBody& body, const RunOptions& options) {
  return TestBackend::Current().run(count, body, options);
}

void OnRanks(int count, const RankBody& body, const RunOptions& options) {
  int number = 0;
  for (const RunOptions& way : EveryWay(options)) {
    EXPECT_OK(TryOnRanks(count, body, way)) << "in the backend's way number " << number++;
  }
}

}  // namespace dtensor::testing
