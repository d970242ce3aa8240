#include "dtensor/collectives/mpi/library.h"

#include <dlfcn.h>

#include "dtensor/tensor/error.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::mpi {

absl::Status LoadLibrary() {
  // Its plug-ins need its symbols to be global.
  if (dlsym(RTLD_DEFAULT, "MPI_Init_thread") != nullptr ||
      dlopen(DTENSOR_LIBMPI, RTLD_LAZY | RTLD_GLOBAL) != nullptr) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(
      absl::StrCat("can't load MPI: ", Escaped(dlerror()),
                   "; build with DTENSOR_MPI_HOME set to this machine's"));
}

void* FindSymbol(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (address != nullptr) return address;
  throw Error(
      Invalid("the program's MPI has no ", name,
              ", so it is not the kind that dtensor was built with; set DTENSOR_MPI_HOME to it"));
}

}  // namespace dtensor::mpi
