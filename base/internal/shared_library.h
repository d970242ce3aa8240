#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

// For vendors' libraries, which are loaded on first use so that other programs start without them.
namespace dtensor {

// Opens the first of `paths` that loads, for good. The error begins "can't load `what`".
absl::StatusOr<void*> OpenSharedLibrary(std::string_view what,
                                        std::initializer_list<std::string> paths,
                                        bool exports_symbols = false);
absl::StatusOr<void*> FindInSharedLibrary(void* library, const char* name);

}  // namespace dtensor

// The function `name`, as its header declares it, which `find(name)` looks up once.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define DT_LAZY_FUNCTION(find, name)                       \
  [] {                                                     \
    static void* const dt_function = find(#name);          \
    return reinterpret_cast<decltype(&name)>(dt_function); \
  }()
// NOLINTEND(bugprone-macro-parentheses)
