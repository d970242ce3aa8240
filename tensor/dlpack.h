#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dtensor/tensor/tensor.h"

#pragma GCC visibility push(default)

// From <dlpack/dlpack.h>.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace dtensor {

// Shares the tensor's memory, which stays valid until the consumer calls the deleter, even after
// its world has ended. The legacy form is for consumers older than DLPack 1.0.
//
// On a GPU, `consumer` is the stream that the consumer names, by default the current one. It is
// made to wait for the current stream, and the memory is not reused before the work that it has
// when the deleter is called. The stream -1 leaves both to the consumer.
DLManagedTensorVersioned* ToDLPack(const Tensor& tensor, std::optional<CudaStream> consumer = {});
DLManagedTensor* ToLegacyDLPack(const Tensor& tensor, std::optional<CudaStream> consumer = {});

// Shares the producer's memory, and calls the deleter when the last view goes. A read-only tensor
// is copied. After a failure the caller still owns `managed`.
//
// On a GPU, give the `producer`'s stream: the current stream then waits for it, and it waits for
// this library's use of the memory before the deleter is called. Without it, the data must be ready
// on the current stream, and the host does that last wait.
absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* managed,
                                  std::optional<CudaStream> producer = {});
absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* managed,
                                  std::optional<CudaStream> producer = {});

}  // namespace dtensor

#pragma GCC visibility pop
