#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dtensor/tensor/error.h"

#define EXPECT_OK(...) EXPECT_TRUE(::dtensor::testing::Succeeds(__VA_ARGS__))
#define ASSERT_OK(...) ASSERT_TRUE(::dtensor::testing::Succeeds(__VA_ARGS__))

namespace dtensor::testing {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
// Sweeps take every n-th case under a sanitizer, which is that many times slower.
inline constexpr int kSweepStride = 7;
#else
inline constexpr int kSweepStride = 1;
#endif

::testing::AssertionResult Succeeds(const absl::Status& status);
// Whether `status` is a failure, on one line, whose message has `words` in it.
::testing::AssertionResult FailsWith(const absl::Status& status, std::string_view words);
::testing::AssertionResult Contains(std::string_view text, std::string_view words);

template <typename T>
::testing::AssertionResult Succeeds(const absl::StatusOr<T>& result) {
  return Succeeds(result.status());
}

template <typename T>
::testing::AssertionResult FailsWith(const absl::StatusOr<T>& result, std::string_view words) {
  return FailsWith(result.status(), words);
}

template <typename Body>
::testing::AssertionResult ThrowsWith(const Body& body, std::string_view words) {
  try {
    body();
  } catch (const Error& error) {
    return FailsWith(error.status(), words);
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

// A path in the running test's own temporary folder.
std::string TempPath(std::string_view name);
// Returns the path.
std::string WriteTempFile(std::string_view name, std::string_view contents);
std::string ReadWholeFile(const std::string& path);

}  // namespace dtensor::testing
