#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "dtensor/collectives/world.h"
#include "dtensor/sync/internal/reads.h"
#include "dtensor/sync/tensors.h"

// Reads of tensors that may be on a GPU. The functions throw Error.
namespace dtensor::sync {

// The GPU by which a rank would reach the other job, or the CPU.
Device GpuOf(const World& world, const SyncTensors& tensors);
// Empty unless NCCL could use it.
std::string IdentityOf(Device gpu);

// Strided elements of `dtype`, from element `start` on at the address of `tensor`.
Tensor ElementsIn(const Tensor& tensor, DType dtype, int64_t start, DimsView sizes, Dims strides);

// Copies the elements of `read` to the host, and makes it a read of the copy.
Tensor BringToHost(Read& read, const Tensor& tensor);

// Writes `from` to `to` through the casts, with the bits and the errors that the host gives.
void CastOnGpu(Tensor from, absl::Span<const DType> casts, std::string_view name, const Tensor& to);

// The results in one message lie at such distances.
inline int64_t PackedBytes(const Read& read) { return (read.ResultBytes() + 15) / 16 * 16; }
inline Tensor ResultIn(const Tensor& message, int64_t offset, const Read& read) {
  const DType dtype = read.result_dtype();
  return ElementsIn(message, dtype, offset / SizeOf(dtype), read.sizes, {});
}

}  // namespace dtensor::sync
