#include "dtensor/tensor/internal/gpu.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

constinit Gpu::Driver installed = {};
constinit std::atomic<bool> is_started = false;

// -1 if the child couldn't tell, as when another library has started CUDA in this process.
int CountInChild() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return -1;
  const pid_t child = fork();
  if (child == 0) {
    // Another thread of the parent may have held a lock.
    alarm(60);
    const int count = installed.count().value_or(-1);
    _exit(write(ends[1], &count, sizeof(count)) > 0 ? 0 : 1);
  }
  close(ends[1]);
  int count = -1;
  static_cast<void>(TEMP_FAILURE_RETRY(read(ends[0], &count, sizeof(count))));
  close(ends[0]);
  if (child > 0) static_cast<void>(TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0)));
  return count;
}

}  // namespace

void Gpu::Install(Driver driver) { installed = driver; }

absl::StatusOr<int> Gpu::Count() {
  if (installed.count == nullptr) return absl::UnimplementedError("this build has no CUDA");
  absl::StatusOr<int> count = installed.count();
  if (count.ok() && !is_started) is_started = true;
  return count;
}

bool Gpu::IsStarted() { return is_started; }

Gpu& Gpu::Of(Device device) {
  const absl::StatusOr<int> count = Count();
  if (!count.ok()) throw Error(WithContext(count.status(), "can't use " + device.ToString()));
  if (device.index < 0 || device.index >= *count)
    ThrowInvalid("can't use ", device.ToString(), ": this process sees ", Counted(*count, "GPU"));
  return installed.open(device.index);
}

int GpuCount() {
  if (installed.count != nullptr && !is_started) {
    // So that RunRanks(GpuCount(), ...) can still fork.
    static const int count = CountInChild();
    if (count > 0) return count;
  }
  return Gpu::Count().value_or(0);
}

Allocator& AllocatorOf(Device device) {
  return device.is_cpu() ? HeapAllocator() : Gpu::Of(device).allocator();
}

}  // namespace dtensor
