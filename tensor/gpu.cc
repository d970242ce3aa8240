#include "dtensor/tensor/gpu.h"

#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor {
namespace {

constinit Gpu::Driver installed = {};

}  // namespace

void Gpu::Install(Driver driver) { installed = driver; }

absl::StatusOr<int> Gpu::Count() {
  if (installed.count == nullptr) return absl::UnimplementedError("this build has no CUDA");
  return installed.count();
}

Gpu& Gpu::Of(Device device) {
  const absl::StatusOr<int> count = Count();
  if (!count.ok()) throw Error(WithContext(count.status(), "can't use " + device.ToString()));
  if (device.index < 0 || device.index >= *count) {
    throw Error(
        Invalid("can't use ", device.ToString(), ": this process sees ", Counted(*count, "GPU")));
  }
  return installed.open(device.index);
}

int GpuCount() { return Gpu::Count().value_or(0); }

Allocator& AllocatorOf(Device device) {
  return device.is_cpu() ? HeapAllocator() : Gpu::Of(device).allocator();
}

}  // namespace dtensor
