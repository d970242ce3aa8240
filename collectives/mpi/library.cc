#include "dtensor/collectives/mpi/library.h"

#include <dlfcn.h>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::mpi {

absl::Status LoadLibrary() {
#ifdef OPEN_MPI
  constexpr bool kIsBuiltForOpenMpi = true;
#else
  constexpr bool kIsBuiltForOpenMpi = false;
#endif
  // Its plug-ins need its symbols to be global.
  const auto load = [](const char* name) {
    return dlopen(name, RTLD_LAZY | RTLD_GLOBAL) != nullptr;
  };
  // A package runs where the build's own MPI is not.
  if (FindSymbol("MPI_Init_thread") == nullptr && !load(DTENSOR_LIBMPI) &&
      !load(kIsBuiltForOpenMpi ? "libmpi.so.40" : "libmpi.so.12")) {
    return absl::UnavailableError(absl::StrCat("can't load MPI: ", Escaped(dlerror()),
                                               "; add its folder to LD_LIBRARY_PATH, or build with "
                                               "DTENSOR_MPI_HOME set to this machine's"));
  }
  if ((FindSymbol("ompi_mpi_comm_world") != nullptr) == kIsBuiltForOpenMpi) return absl::OkStatus();
  return Invalid(
      "the program links another kind of MPI than dtensor was built with; set DTENSOR_MPI_HOME to "
      "it");
}

void* FindSymbol(const char* name) { return dlsym(RTLD_DEFAULT, name); }

}  // namespace dtensor::mpi
