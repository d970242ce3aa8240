#include "dtensor/base/internal/shared_library.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"

namespace dtensor {

absl::StatusOr<void*> OpenSharedLibrary(std::string_view what,
                                        std::initializer_list<std::string> paths,
                                        bool exports_symbols) {
  for (const std::string& path : paths) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | (exports_symbols ? RTLD_GLOBAL : 0)))
      return library;
  }
  return absl::UnavailableError(absl::StrCat("can't load ", what, ": ", Escaped(dlerror()),
                                             "; add its folder to LD_LIBRARY_PATH"));
}

absl::StatusOr<void*> FindInSharedLibrary(void* library, const char* name) {
  if (void* address = dlsym(library, name)) return address;
  return absl::UnavailableError(absl::StrCat(Escaped(dlerror()), "; use a newer version of it"));
}

}  // namespace dtensor
