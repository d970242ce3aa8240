#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace dtensor::s3 {

struct Request {
  // As the S3 API names it.
  const char* operation;
  const char* method;
  // "s3://bucket/key". Errors name it.
  std::string url;
  // It is about the bucket, and the key only says which part.
  bool is_of_bucket = false;
  std::map<std::string, std::string> query = {};
  std::map<std::string, std::string> headers = {};
  std::string_view body = {};
  // If not empty, the reply's body must have this size, and goes here.
  absl::Span<char> into = {};
};

struct Reply {
  // With names in lower case.
  std::map<std::string, std::string> headers;
  std::string body;
};

// Thread-safe. It tries again after throttling, a server's error or a lost connection, and then
// fails as Unavailable. A missing key or upload is NotFound, and an object that isn't the one asked
// for DataLoss.
absl::StatusOr<Reply> Send(const Request& request);

}  // namespace dtensor::s3
