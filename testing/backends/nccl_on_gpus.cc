// Runs a test program's ranks on real GPUs, as processes, if DTENSOR_TEST_GPUS is set, and skips
// its tests otherwise.

#include <algorithm>

#include "dtensor/collectives/launcher.h"
#include "dtensor/tensor/internal/gpu.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

void UseGpus(int gpus) {
  const auto run = [gpus](int count, const RankBody& body, RunOptions options) {
    options.backend = Backend::kNccl;
    options.mode = RunOptions::Mode::kProcesses;
    options.world.share_gpus = count > gpus;
    options.grace_period = std::chrono::seconds(30);
    absl::Status status = RunOnThisMachine(count, body, options);
    EXPECT_FALSE(Contains(status.message(), "; then rank"))
        << "an abort hung or crashed: " << status;
    return status;
  };
  // Ranks that share a GPU take turns on it, which costs milliseconds for every call.
  TestBackend::Current() = {.backend = Backend::kNccl,
                            .sweep_stride = gpus >= 8 ? 1 : 13,
                            .most_ranks = std::max(gpus, 8),
                            .short_timeout = std::chrono::seconds(40),
                            .run = run,
                            .ways = [](const RunOptions& options) { return std::vector{options}; }};
}

// A skip in an environment would report every case as passed.
class NeedsGpus : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override {
    if (!EnvironmentVariable("DTENSOR_TEST_GPUS")) GTEST_SKIP() << "it needs --config=gpu";
    const int gpus = GpuCount();
    ASSERT_GT(gpus, 0) << "--config=gpu needs a GPU: " << Gpu::Count().status();
    UseGpus(gpus);
  }
};

[[maybe_unused]] const bool is_installed =
    (::testing::UnitTest::GetInstance()->listeners().Append(new NeedsGpus), true);

}  // namespace
}  // namespace dtensor::testing
