#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace dtensor {

// A status and a value as one string: the code in a byte, and then the value or the message.
inline std::string EncodeResult(const absl::Status& status, std::string_view value = {}) {
  return static_cast<char>(status.code()) + std::string(status.ok() ? value : status.message());
}

inline absl::StatusOr<std::string> DecodeResult(const std::string& encoded) {
  if (encoded.empty()) return absl::DataLossError("the answer is empty");
  if (encoded[0] == '\0') return encoded.substr(1);
  return absl::Status(static_cast<absl::StatusCode>(encoded[0]), encoded.substr(1));
}

}  // namespace dtensor
