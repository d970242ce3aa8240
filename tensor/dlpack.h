#pragma once

#include "absl/status/statusor.h"
#include "dtensor/tensor/tensor.h"

// From <dlpack/dlpack.h>.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace dtensor {

// Shares the tensor's memory, which stays valid until the consumer calls the deleter, even after
// its world has ended. The legacy form is for consumers older than DLPack 1.0.
DLManagedTensorVersioned* ToDLPack(const Tensor& tensor);
DLManagedTensor* ToLegacyDLPack(const Tensor& tensor);

// Shares the producer's memory, and calls the deleter when the last view goes. A read-only tensor
// is copied. After a failure the caller still owns `managed`.
absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* managed);
absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* managed);

}  // namespace dtensor
