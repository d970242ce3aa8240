#include "dtensor/sync/internal/gpu_reads.h"

#include <cmath>

#include "dtensor/collectives/internal/gpu_link.h"
#include "dtensor/models/internal/casting.h"

namespace dtensor::sync {
namespace {

// False also if only the host can tell.
bool Fits(const Tensor& values, DType dtype) {
  const auto is_usual = [](DType one) { return one >= DType::kF32 && one <= DType::kBF16; };
  if (values.device().is_cpu() || !is_usual(values.dtype()) || !is_usual(dtype)) return false;
  const float largest = GpuLink::driver.largest_magnitude(values);
  return std::isfinite(largest) &&
         models::FindMisfit(DType::kF32, dtype, reinterpret_cast<const std::byte*>(&largest), 1) ==
             1;
}

}  // namespace

Device GpuOf(const World& world, const SyncTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.local.device().is_cpu()) return tensor.local.device();
  }
  return world.device();
}

std::string IdentityOf(Device gpu) {
  return gpu.is_cpu() || GpuLink::driver.identify == nullptr ? "" : GpuLink::driver.identify(gpu);
}

Tensor ElementsIn(const Tensor& tensor, DType dtype, int64_t start, DimsView sizes, Dims strides) {
  return OrThrow(Tensor::Borrow(tensor.bytes() + start * SizeOf(dtype), sizes, dtype,
                                {std::move(strides), tensor.device(), [tensor] {}}));
}

Tensor BringToHost(Read& read, const Tensor& tensor) {
  const Tensor elements = ElementsIn(tensor, read.dtype, read.start, read.sizes, read.strides);
  read.start = 0;
  read.strides = ContiguousStrides(read.sizes);
  return elements.Clone(HeapAllocator());
}

void CastOnGpu(Tensor from, absl::Span<const DType> casts, std::string_view name,
               const Tensor& to) {
  for (; !casts.empty() && Fits(from, casts.front()); casts.remove_prefix(1))
    from = from.To(casts.front());
  if (casts.empty()) return to.CopyFrom(from);
  Read read{0, from.dtype(), 0, from.shape(), from.strides(), {casts.begin(), casts.end()}};
  const Tensor elements = BringToHost(read, from);
  const Tensor result = Tensor::Empty(to.shape(), to.dtype());
  OrThrow(CarryOut(read, {elements.bytes(), name},
                   {result.bytes(), result.strides(), SizeOf(result.dtype())}));
  to.CopyFrom(result);
}

}  // namespace dtensor::sync
