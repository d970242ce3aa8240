#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/internal/s3/objects.h"

// Looking at a path, on a disk or on S3.
namespace dtensor {

// While it lives, this thread lists each S3 folder once, so it sees one state of it. A failure to
// look makes a path seem missing, so whatever is decided meanwhile holds only if status() is OK.
class PathScope {
 public:
  PathScope() : outer_(std::exchange(current_, this)) {}
  PathScope(const PathScope&) = delete;
  PathScope& operator=(const PathScope&) = delete;
  ~PathScope() { current_ = outer_; }

  // The outermost, or null.
  static PathScope* Outermost();

  absl::Status status() const { return Outermost()->status_; }
  // Keeps a failure to read, for callers that would take it for a damaged file and go on. Returns
  // it.
  absl::Status Note(const absl::Status& read) const {
    Outermost()->status_.Update(read);
    return read;
  }
  // Of the version of every file that was opened.
  uint64_t versions() const { return Outermost()->versions_.value(); }
  static void NoteVersion(std::string_view version);

  // For an S3 folder, sorted. Empty if it doesn't exist.
  const std::vector<s3::Object>& List(const std::string& folder);
  absl::StatusOr<s3::Object> Find(const std::string& url);

 private:
  // Null if earlier answers show that nothing is there, and nothing if they don't tell.
  std::optional<const s3::Object*> Recall(const std::string& url) const;

  static inline thread_local PathScope* current_ = nullptr;

  PathScope* const outer_;
  absl::Status status_;
  Hasher versions_;
  std::map<std::string, std::vector<s3::Object>> listings_;
  std::set<std::string> missing_;
};

// Absolute, with no "." or "..", and no slash at its end. A key keeps its dots.
std::string NormalPath(const std::string& path);
// The same, with its links followed as far as it exists.
std::string RealPath(const std::string& path);

// These follow links.
bool PathExists(const std::string& path);
bool IsFolder(const std::string& path);
bool IsRegularFile(const std::string& path);
// 0 unless it is a file.
int64_t SizeOfFile(const std::string& path);

// Sorted.
absl::StatusOr<std::vector<std::filesystem::path>> ListFolder(const std::string& folder);
// Empty unless it is a folder that can be listed.
std::vector<std::filesystem::path> EntriesOf(const std::filesystem::path& folder);
// The paths that a shell's pattern names, sorted.
std::vector<std::string> PathsMatching(const std::string& pattern);

}  // namespace dtensor
