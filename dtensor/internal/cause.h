#pragma once

#include <string_view>
#include <utility>

#include "dtensor/base/status_util.h"
#include "dtensor/tensor/error.h"

// What this thread is doing, for traces and errors.
namespace dtensor {

struct Redistribution;

struct Cause {
  static Cause& Current() {
    static thread_local Cause cause;
    return cause;
  }

  std::string_view operation;
  // The dotted name of the innermost module.
  std::string_view module;
  bool is_backward = false;
  // Set while its exchange is issued.
  const Redistribution* redistribution = nullptr;
  // The parameters that a redistribution moves. Ranks compare it, as a part of the call.
  std::string_view subject = {};
};

// Puts the module's and the operator's names before a failure's message.
inline absl::Status InOperation(const absl::Status& status) {
  const Cause& cause = Cause::Current();
  if (status.ok() || (cause.operation.empty() && cause.module.empty())) return status;
  const bool has_both = !cause.operation.empty() && !cause.module.empty();
  return WithContext(status, absl::StrCat(cause.module, has_both ? ": " : "", cause.operation,
                                          cause.is_backward ? ", backward" : ""));
}
template <typename T>
absl::StatusOr<T> InOperation(absl::StatusOr<T> result) {
  return result.ok() ? std::move(result) : InOperation(result.status());
}

namespace ops {

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw Error(InOperation(Invalid(parts...)));
}

}  // namespace ops

// For the subject of a batch.
inline void AppendName(std::string& names, std::string_view name) {
  if (!name.empty()) absl::StrAppend(&names, names.empty() ? "" : ", ", name);
}

// Gives a variable a value while it lives.
template <typename T>
class ScopedValue {
 public:
  ScopedValue(T& variable, std::type_identity_t<T> value)
      : variable_(variable), outer_(std::exchange(variable, std::move(value))) {}
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = std::move(outer_); }

 private:
  T& variable_;
  T outer_;
};

// Names the operator that is running, unless it is a part of another.
class OperationScope : ScopedValue<std::string_view> {
 public:
  explicit OperationScope(std::string_view name)
      : ScopedValue(Cause::Current().operation,
                    Cause::Current().operation.empty() ? name : Cause::Current().operation) {}
};

}  // namespace dtensor
