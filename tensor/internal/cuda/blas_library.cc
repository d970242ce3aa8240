#include "dtensor/tensor/internal/cuda/blas_library.h"

#include <cublas_api.h>

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/shared_library.h"
#include "dtensor/tensor/error.h"

namespace dtensor::cuda {

void* FindBlasFunction(const char* name) {
  static const std::string file = absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  static void* const library = OrThrow(OpenSharedLibrary(
      "cuBLASLt, which a matmul on a GPU needs", {file, DTENSOR_CUDA_LIBRARIES "/" + file}));
  return OrThrow(FindInSharedLibrary(library, name));
}

}  // namespace dtensor::cuda
