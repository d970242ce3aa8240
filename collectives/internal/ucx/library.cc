#include "dtensor/collectives/internal/ucx/library.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/error.h"

namespace dtensor::ucx {

void* FindFunction(const char* name) {
  static void* const library = [] {
    // As it loads, UCX would take over the program's signals, SIGHUP too, and log to standard
    // output.
    for (const auto [variable, value] : {std::pair{"UCX_ERROR_SIGNALS", ""},
                                         {"UCX_DEBUG_SIGNO", "0"},
                                         {"UCX_LOG_FILE", "stderr"},
                                         {"UCX_LOG_LEVEL", "error"}}) {
      setenv(variable, value, /*overwrite=*/0);
    }
    // The first is the Python wheel's own copy.
    return OrThrow(OpenSharedLibrary("UCX", {"libucp-dtensor.so.0", "libucp.so.0"}));
  }();
  return OrThrow(FindInSharedLibrary(library, name));
}

absl::Status StatusOf(ucs_status_t status, std::string_view what) {
  if (status == UCS_OK) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("UCX failed in ", what, ": ", ucs_status_string(status)));
}

}  // namespace dtensor::ucx
