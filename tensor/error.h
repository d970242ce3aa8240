#pragma once

#include <stdexcept>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "dtensor/base/status_util.h"

#pragma GCC visibility push(default)

namespace dtensor {

// What tensor maths throws, so that expressions compose. Everything else returns a status.
class Error : public std::runtime_error {
 public:
  explicit Error(absl::Status status)
      : std::runtime_error(std::string(status.message())), status_(std::move(status)) {}

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

template <typename... Parts>
[[noreturn]] void ThrowInvalid(const Parts&... parts) {
  throw Error(Invalid(parts...));
}

// Turns a failed status into an Error.
inline void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw Error(status);
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace dtensor

#pragma GCC visibility pop
