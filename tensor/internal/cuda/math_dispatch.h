#pragma once

#include <cstddef>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/tensor/internal/math/launch.h"
#include "dtensor/tensor/stream.h"

// Picks a launch's kernel, and cuts its rows into tasks to suit it. On the current device. These
// throw Error.
namespace dtensor::cuda {

void DispatchMath(const math::Launch& launch, CudaStream stream);

// For launches that don't depend on each other. `upload` returns a copy of its bytes on the GPU,
// which lasts until the stream has run these.
void DispatchMathLists(const std::vector<math::Launch>& launches,
                       absl::FunctionRef<const std::byte*(const void*, int64_t)> upload,
                       CudaStream stream);

}  // namespace dtensor::cuda
