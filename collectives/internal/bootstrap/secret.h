#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace dtensor {

// Of a key, a random value and a digest.
inline constexpr size_t kSecretBytes = 32;

// `given`, or else DTENSOR_SECRET, or else the user's private file, which it makes if need be.
absl::StatusOr<std::string> FindSecret(const std::string& given);

// In hexadecimal, with kSecretBytes characters. Nobody can guess it.
std::string RandomToken();
// A cryptographic hash of the list.
std::string Digest(std::initializer_list<std::string_view> parts);

}  // namespace dtensor
