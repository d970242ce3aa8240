#pragma once

#include <cstdint>
#include <string_view>

#include "dtensor/base/internal/result_bytes.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

// What all stores do alike.
namespace dtensor {

inline absl::Status KeyIsAbsentError(std::string_view key) {
  return absl::DeadlineExceededError("nobody has set the key " + Quoted(key));
}

// For Store::Add. An empty value counts as 0.
inline absl::StatusOr<int64_t> AddToValue(std::string_view value, int64_t amount) {
  DT_ASSIGN_OR_RETURN(int64_t sum, ParseInteger(value.empty() ? "0" : value, "the key's value"));
  if (__builtin_add_overflow(sum, amount, &sum)) return Invalid("the key's value would overflow");
  return sum;
}

}  // namespace dtensor
