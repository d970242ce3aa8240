#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Writes control characters and broken UTF-8 as \xNN, so that text from a file can't steer a
// terminal or break a line.
std::string Escaped(std::string_view text);

// Escaped, in single quotes, and cut short if it is very long. For error messages.
std::string Quoted(std::string_view text);

// "1 rank", "2 ranks". The plural is the singular with an s unless given.
std::string Counted(int64_t count, std::string_view singular, std::string_view plural = {});

// "512 B", "1.5 MiB".
std::string FormatBytes(int64_t bytes);

// Reads "4096", "64MiB", "1.5 GB" or "2g". A bare K, M, G or T is a power of 1,024.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

// "850 ns", "12.3 us", "4.56 ms", "1.2 s".
std::string FormatSeconds(double seconds);
inline std::string FormatSeconds(std::chrono::duration<double> time) {
  return FormatSeconds(time.count());
}

// Reads "10us", "30s" or "5min". A bare number is seconds.
absl::StatusOr<double> ParseSeconds(std::string_view text);
// The same, rounded up, and more than 0.
absl::StatusOr<std::chrono::milliseconds> ParseTimeout(std::string_view text);

// Reads a decimal integer. `what` names it in the error.
absl::StatusOr<int64_t> ParseInteger(std::string_view text, std::string_view what);

}  // namespace dtensor

#pragma GCC visibility pop
