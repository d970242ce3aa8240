#include "dtensor/collectives/internal/mpi/library.h"

#include <dlfcn.h>

#include "dtensor/base/status_util.h"

namespace dtensor::mpi {

absl::Status LoadLibrary() {
#ifdef OPEN_MPI
  constexpr bool kIsBuiltForOpenMpi = true;
#else
  constexpr bool kIsBuiltForOpenMpi = false;
#endif
  if (FindSymbol("MPI_Init_thread") == nullptr) {
    // A package runs where the build's own MPI is not. Its plug-ins need its symbols.
    const auto opened = OpenSharedLibrary(
        "MPI", {DTENSOR_LIBMPI, kIsBuiltForOpenMpi ? "libmpi.so.40" : "libmpi.so.12"},
        /*exports_symbols=*/true);
    if (!opened.ok()) {
      return absl::UnavailableError(absl::StrCat(
          opened.status().message(), ", or build with DTENSOR_MPI_HOME set to this machine's"));
    }
  }
  if ((FindSymbol("ompi_mpi_comm_world") != nullptr) == kIsBuiltForOpenMpi) return absl::OkStatus();
  return Invalid(
      "the program links another kind of MPI than dtensor was built with; set DTENSOR_MPI_HOME to "
      "it");
}

void* FindSymbol(const char* name) { return dlsym(RTLD_DEFAULT, name); }

}  // namespace dtensor::mpi
