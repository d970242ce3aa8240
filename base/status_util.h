#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#pragma GCC visibility push(default)

#define DT_RETURN_IF_ERROR(...)                                    \
  do {                                                             \
    if (absl::Status dt_status = (__VA_ARGS__); !dt_status.ok()) { \
      return dt_status;                                            \
    }                                                              \
  } while (false)

#define DT_CONCAT_TOKENS(a, b) a##b
#define DT_CONCAT(a, b) DT_CONCAT_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define DT_ASSIGN_OR_RETURN_AS(result, target, ...)    \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define DT_ASSIGN_OR_RETURN(target, ...) \
  DT_ASSIGN_OR_RETURN_AS(DT_CONCAT(dt_result_, __LINE__), target, __VA_ARGS__)

namespace dtensor {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

// Puts "context: " before a failure's message.
absl::Status WithContext(const absl::Status& status, std::string_view context);

template <typename T>
absl::StatusOr<T> WithContext(absl::StatusOr<T> result, std::string_view context) {
  if (result.ok()) return result;
  return WithContext(result.status(), context);
}

}  // namespace dtensor

#pragma GCC visibility pop
