// Runs a test program's ranks on the real NCCL backend, as threads, over the fakes of CUDA and
// NCCL. Every test must keep their contracts.

#include "dtensor/testing/gpu/fakes.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

absl::Status Run(int count, const RankBody& body, RunOptions options) {
  options.backend = Backend::kNccl;
  options.mode = RunOptions::Mode::kThreads;
  const gpu::Counts before = gpu::CountsOf(0);
  absl::Status status = RunOnThisMachine(count, body, options);
  for (int device = 0; device < GpuCount(); ++device) gpu::RunAllThatCan(device);
  const gpu::Counts left = gpu::CountsOf(0) - before;
  EXPECT_EQ(left.live_allocations, 0);
  EXPECT_EQ(left.live_communicators, 0);
  return status;
}

class ContractChecker : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    for (int device = 0; device < GpuCount(); ++device) gpu::RunAllThatCan(device);
    EXPECT_EQ(gpu::TakeViolations(), std::vector<std::string>());
  }
};

[[maybe_unused]] const bool is_installed = [] {
  ::testing::UnitTest::GetInstance()->listeners().Append(new ContractChecker);
  TestBackend::Current() = {.backend = Backend::kNccl,
                            .sweep_stride = kSweepStride == 1 ? 2 : 23,
                            .run = Run,
                            .ways = [](const RunOptions& options) { return std::vector{options}; }};
  return true;
}();

}  // namespace
}  // namespace dtensor::testing
