#pragma once

namespace dtensor::cuda {

// The address of one of cuBLASLt's functions. The library is half a gigabyte, so it is loaded only
// when a GPU first multiplies. Throws Error if it can't be. testing/gpu has a fake.
void* FindBlasFunction(const char* name);

}  // namespace dtensor::cuda
