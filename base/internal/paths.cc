#include "dtensor/base/internal/paths.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

// Empty if there is nothing.
std::optional<s3::Object> LookUp(const std::string& url) {
  PathScope scope;
  absl::StatusOr<s3::Object> found = scope.Find(url);
  return found.ok() ? std::optional(*std::move(found)) : std::nullopt;
}

std::vector<std::string> UrlsMatching(const std::string& pattern) {
  const size_t wild = pattern.find_first_of("*?[");
  if (wild == std::string::npos)
    return PathExists(pattern) ? std::vector{pattern} : std::vector<std::string>();
  const size_t begin = pattern.rfind('/', wild),
               end = std::min(pattern.find('/', wild), pattern.size());
  const std::string part = pattern.substr(begin + 1, end - begin - 1);
  std::vector<std::string> urls;
  if (begin < s3::kScheme.size()) return urls;
  for (const std::filesystem::path& entry : EntriesOf(pattern.substr(0, begin))) {
    if (fnmatch(part.c_str(), entry.filename().c_str(), FNM_PERIOD) != 0) continue;
    const std::string url = entry.string() + pattern.substr(end);
    std::ranges::move(end == pattern.size() ? std::vector{url} : UrlsMatching(url),
                      std::back_inserter(urls));
  }
  return urls;
}

}  // namespace

PathScope* PathScope::Outermost() {
  PathScope* scope = current_;
  while (scope != nullptr && scope->outer_ != nullptr) scope = scope->outer_;
  return scope;
}

void PathScope::NoteVersion(std::string_view version) {
  if (PathScope* scope = Outermost()) scope->versions_.AddBytes(version);
}

const std::vector<s3::Object>& PathScope::List(const std::string& folder) {
  if (outer_ != nullptr) return outer_->List(folder);
  const auto [known, is_new] = listings_.try_emplace(NormalPath(folder));
  if (!is_new || !status_.ok()) return known->second;
  absl::StatusOr<std::vector<s3::Object>> objects = s3::List(known->first);
  status_ = objects.status();
  if (objects.ok()) known->second = *std::move(objects);
  std::ranges::stable_sort(known->second, {}, &s3::Object::url);
  return known->second;
}

std::optional<const s3::Object*> PathScope::Recall(const std::string& url) const {
  if (missing_.contains(url)) return nullptr;
  const size_t slash = url.rfind('/');
  if (slash < s3::kScheme.size()) return std::nullopt;
  const auto parent = listings_.find(url.substr(0, slash));
  if (parent == listings_.end()) {
    const bool is_absent = Recall(url.substr(0, slash)) == nullptr;
    return is_absent ? std::optional<const s3::Object*>(nullptr) : std::nullopt;
  }
  const auto found = std::ranges::lower_bound(parent->second, url, {}, &s3::Object::url);
  return found != parent->second.end() && found->url == url ? &*found : nullptr;
}

absl::StatusOr<s3::Object> PathScope::Find(const std::string& url) {
  if (outer_ != nullptr) return outer_->Find(url);
  const std::string normal = NormalPath(url);
  const bool is_bucket = s3::KeyOf(normal).empty();
  if (const std::optional<const s3::Object*> known = Recall(normal)) {
    if (*known != nullptr) return **known;
  } else if (!List(normal).empty() || (is_bucket && status_.ok())) {
    return s3::Object{.url = normal, .is_folder = true};
  } else if (status_.ok()) {
    // Its folder may be a whole bucket, too long to list.
    absl::StatusOr<s3::Object> object = s3::Head(normal);
    if (object.ok()) return object;
    if (!absl::IsNotFound(object.status())) status_ = object.status();
    missing_.insert(normal);
  }
  DT_RETURN_IF_ERROR(status_);
  return Invalid("there is no object or folder ", Quoted(url), "; check the path");
}

std::string NormalPath(const std::string& path) {
  if (s3::IsUrl(path)) {
    std::string url(s3::kScheme);
    for (const char c : path.substr(url.size())) {
      if (c != '/' || url.back() != '/' || url == s3::kScheme) url += c;
    }
    if (url.ends_with('/') && url != s3::kScheme) url.pop_back();
    return url;
  }
  std::error_code error;
  const std::filesystem::path normal = std::filesystem::absolute(path, error).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

std::string RealPath(const std::string& path) {
  if (s3::IsUrl(path)) return NormalPath(path);
  std::error_code error;
  const std::filesystem::path real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return NormalPath(error ? path : real.string());
}

bool PathExists(const std::string& path) {
  std::error_code error;
  return s3::IsUrl(path) ? LookUp(path).has_value() : std::filesystem::exists(path, error);
}

bool IsFolder(const std::string& path) {
  std::error_code error;
  return s3::IsUrl(path) ? LookUp(path).value_or(s3::Object()).is_folder
                         : std::filesystem::is_directory(path, error);
}

bool IsRegularFile(const std::string& path) {
  std::error_code error;
  return s3::IsUrl(path) ? !LookUp(path).value_or(s3::Object{.is_folder = true}).is_folder
                         : std::filesystem::is_regular_file(path, error);
}

int64_t SizeOfFile(const std::string& path) {
  if (s3::IsUrl(path)) return LookUp(path).value_or(s3::Object()).size;
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(size);
}

absl::StatusOr<std::vector<std::filesystem::path>> ListFolder(const std::string& folder) {
  std::vector<std::filesystem::path> entries;
  if (s3::IsUrl(folder)) {
    PathScope scope;
    for (const s3::Object& object : scope.List(folder)) entries.emplace_back(object.url);
    DT_RETURN_IF_ERROR(scope.status());
    entries.erase(std::ranges::unique(entries).begin(), entries.end());
    return entries;
  }
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    entries.push_back(entry->path());
  if (error) return Invalid("can't list ", Quoted(folder), ": ", error.message());
  std::ranges::sort(entries);
  return entries;
}

std::vector<std::filesystem::path> EntriesOf(const std::filesystem::path& folder) {
  return ListFolder(folder).value_or(std::vector<std::filesystem::path>());
}

std::vector<std::string> PathsMatching(const std::string& pattern) {
  if (s3::IsUrl(pattern)) return UrlsMatching(pattern);
  glob_t matches{};
  std::vector<std::string> paths;
  if (glob(pattern.c_str(), 0, nullptr, &matches) == 0)
    paths.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  return paths;
}

}  // namespace dtensor
