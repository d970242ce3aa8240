#include "dtensor/collectives/internal/nccl/library.h"

#include "dtensor/tensor/error.h"

namespace dtensor::nccl {

// By its name first, which finds the copy that the program has loaded, as PyTorch does.
void* FindFunction(const char* name) {
  static void* const library =
      OrThrow(OpenSharedLibrary("NCCL", {"libnccl.so.2", DTENSOR_NCCL_LIBRARIES "/libnccl.so.2"}));
  return OrThrow(FindInSharedLibrary(library, name));
}

}  // namespace dtensor::nccl
