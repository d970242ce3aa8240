#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

// The calls of the S3 API that checkpoints need, on URLs like "s3://bucket/key". They are
// thread-safe, and fail as Send does.
namespace dtensor::s3 {

// The most that one request fetches. The client holds as much again.
inline constexpr int64_t kBytesPerRequest = 8 << 20;
inline constexpr std::string_view kScheme = "s3://";
inline bool IsUrl(std::string_view path) { return path.starts_with(kScheme); }
std::string_view BucketOf(std::string_view url);
std::string_view KeyOf(std::string_view url);

struct Object {
  std::string url;
  int64_t size = 0;
  // It changes with the contents.
  std::string etag = {};
  // Keys go on from here, after a slash.
  bool is_folder = false;
};

absl::StatusOr<Object> Head(const std::string& url);
// What lies directly in a folder, from any number of pages.
absl::StatusOr<std::vector<Object>> List(const std::string& folder);
// It fails unless the object is still that one.
absl::Status Get(const Object& object, int64_t offset, absl::Span<char> into);
absl::StatusOr<std::string> GetWhole(const std::string& url);
absl::Status Put(const std::string& url, std::string_view bytes);
// A missing object is no error.
absl::Status Delete(const std::string& url);

inline constexpr int64_t kMostParts = 10'000;
inline constexpr int64_t kLargestPart = int64_t{5} << 30;

// A multipart upload. Its object appears only when it is completed.
struct Upload {
  static absl::StatusOr<Upload> Begin(const std::string& url);
  // The unfinished ones whose URLs start so.
  static absl::StatusOr<std::vector<Upload>> ListUnder(const std::string& prefix);

  // Parts count from 0, and all but the last need 5 MiB. Returns its etag.
  absl::StatusOr<std::string> PutPart(int64_t part, std::string_view bytes) const;
  absl::Status Complete(const std::vector<std::string>& etags) const;
  // One that has ended already is no error.
  absl::Status Abort() const;

  std::string url;
  std::string id;
};

}  // namespace dtensor::s3
