#include "dtensor/tensor/cuda/blas_library.h"

#include <cublas_api.h>
#include <dlfcn.h>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/error.h"

namespace dtensor::cuda {

void* FindBlasFunction(const char* name) {
  static void* const library = [] {
    const std::string file = absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR);
    for (const std::string& path : {file, absl::StrCat(DTENSOR_CUDA_LIBRARIES "/", file)}) {
      if (void* opened = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return opened;
    }
    throw Error(absl::UnavailableError(absl::StrCat("a matmul on a GPU needs ", file,
                                                    "; add its folder to LD_LIBRARY_PATH (",
                                                    dlerror(), ")")));
  }();
  if (void* function = dlsym(library, name)) return function;
  throw Error(absl::UnavailableError(absl::StrCat("this cuBLASLt has no ", name)));
}

}  // namespace dtensor::cuda
