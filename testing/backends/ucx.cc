// Runs a test program's ranks on UCX, as threads that talk over TCP on the loopback interface.

#include <cstdlib>

#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

absl::Status Run(int count, const RankBody& body, RunOptions options) {
  options.mode = RunOptions::Mode::kThreads;
  options.backend = Backend::kUcx;
  return RunOnThisMachine(count, body, options);
}

[[maybe_unused]] const bool is_installed = [] {
  setenv("UCX_TLS", "tcp", 1);
  setenv("UCX_NET_DEVICES", "lo", 1);
  // Its patches of mmap would overwrite AddressSanitizer's.
  setenv("UCX_MEM_EVENTS", "no", 1);
  TestBackend::Current() = {.backend = Backend::kUcx,
                            .sweep_stride = kSweepStride == 1 ? 3 : 23,
                            .run = Run,
                            .ways = OnSeveralHosts};
  return true;
}();

}  // namespace
}  // namespace dtensor::testing
