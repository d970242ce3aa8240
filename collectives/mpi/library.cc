#include "dtensor/collectives/mpi/library.h"

#include <dlfcn.h>

#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::mpi {

absl::Status LoadLibrary() {
  // Its plug-ins need its symbols to be global.
  if (FindSymbol("MPI_Init_thread") == nullptr &&
      dlopen(DTENSOR_LIBMPI, RTLD_LAZY | RTLD_GLOBAL) == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("can't load MPI: ", Escaped(dlerror()),
                     "; build with DTENSOR_MPI_HOME set to this machine's"));
  }
#ifdef OPEN_MPI
  constexpr bool kIsBuiltForOpenMpi = true;
#else
  constexpr bool kIsBuiltForOpenMpi = false;
#endif
  if ((FindSymbol("ompi_mpi_comm_world") != nullptr) == kIsBuiltForOpenMpi) return absl::OkStatus();
  return Invalid(
      "the program links another kind of MPI than dtensor was built with; set DTENSOR_MPI_HOME to "
      "it");
}

void* FindSymbol(const char* name) { return dlsym(RTLD_DEFAULT, name); }

}  // namespace dtensor::mpi
