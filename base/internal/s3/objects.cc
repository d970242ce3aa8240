#include "dtensor/base/internal/s3/objects.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dtensor/base/internal/s3/client.h"
#include "dtensor/base/internal/s3/xml.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::s3 {
namespace {

absl::StatusOr<Xml> AskForXml(const Request& request,
                              std::initializer_list<std::string_view> records = {}) {
  DT_ASSIGN_OR_RETURN(const Reply reply, Send(request));
  return WithContext(Xml::Parse(reply.body, records), Quoted(request.url));
}

// Each pair is a parameter of the request for the next page, and the reply's element that has its
// value.
absl::StatusOr<std::vector<Xml>> AllPages(Request request,
                                          std::initializer_list<std::string_view> names,
                                          const std::map<std::string, std::string>& markers) {
  for (std::vector<Xml> all;;) {
    DT_ASSIGN_OR_RETURN(Xml page, AskForXml(request, names));
    std::ranges::move(page.records, std::back_inserter(all));
    if (page["IsTruncated"] != "true") return all;
    const auto before = request.query;
    for (const auto& [parameter, element] : markers) request.query[parameter] = page[element];
    if (request.query == before)
      return absl::UnavailableError("the listing of " + Quoted(request.url) + " doesn't go on");
  }
}

std::string UrlBeside(std::string_view url, std::string_view key) {
  return absl::StrCat(kScheme, BucketOf(url), "/", key);
}

absl::Status UnlessMissing(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

std::string_view BucketOf(std::string_view url) {
  url.remove_prefix(kScheme.size());
  return url.substr(0, url.find('/'));
}

std::string_view KeyOf(std::string_view url) {
  return url.substr(std::min(url.size(), kScheme.size() + BucketOf(url).size() + 1));
}

absl::StatusOr<Object> Head(const std::string& url) {
  DT_ASSIGN_OR_RETURN(Reply reply, Send({"HeadObject", "HEAD", url}));
  DT_ASSIGN_OR_RETURN(const int64_t size,
                      ParseInteger(reply.headers["content-length"], "an object's size"));
  return Object{url, size, reply.headers["etag"]};
}

absl::StatusOr<std::vector<Object>> List(const std::string& folder) {
  const std::string prefix = KeyOf(folder).empty() ? "" : absl::StrCat(KeyOf(folder), "/");
  DT_ASSIGN_OR_RETURN(
      const std::vector<Xml> records,
      AllPages({"ListObjectsV2",
                "GET",
                folder,
                true,
                {{"list-type", "2"}, {"delimiter", "/"}, {"prefix", prefix}}},
               {"Contents", "CommonPrefixes"}, {{"continuation-token", "NextContinuationToken"}}));
  std::vector<Object> objects;
  for (const Xml& record : records) {
    const std::string key = record["Key"] + record["Prefix"];
    const std::string_view name = absl::StripSuffix(absl::StripPrefix(key, prefix), "/");
    // A console marks a folder with an empty name. On a disk, the other two would lead out of the
    // copy.
    if (name.empty() || name == "." || name == ".." || absl::StrContains(name, '/')) continue;
    Object& object = objects.emplace_back(UrlBeside(folder, absl::StrCat(prefix, name)), 0,
                                          record["ETag"], key.ends_with('/'));
    if (object.is_folder) continue;
    DT_ASSIGN_OR_RETURN(object.size, ParseInteger(record["Size"], "an object's size"));
  }
  return objects;
}

absl::Status Get(const Object& object, int64_t offset, absl::Span<char> into) {
  for (int64_t done = 0; done < std::ssize(into); done += kBytesPerRequest) {
    const absl::Span<char> part = into.subspan(done, kBytesPerRequest);
    const std::string range =
        absl::StrCat("bytes=", offset + done, "-", offset + done + std::ssize(part) - 1);
    DT_RETURN_IF_ERROR(Send({.operation = "GetObject",
                             .method = "GET",
                             .url = object.url,
                             .headers = {{"Range", range}, {"If-Match", object.etag}},
                             .into = part})
                           .status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> GetWhole(const std::string& url) {
  DT_ASSIGN_OR_RETURN(Reply reply, Send({"GetObject", "GET", url}));
  return std::move(reply.body);
}

absl::Status Put(const std::string& url, std::string_view bytes) {
  return Send({.operation = "PutObject", .method = "PUT", .url = url, .body = bytes}).status();
}

absl::Status Delete(const std::string& url) {
  return UnlessMissing(Send({"DeleteObject", "DELETE", url}).status());
}

absl::StatusOr<Upload> Upload::Begin(const std::string& url) {
  DT_ASSIGN_OR_RETURN(const Xml reply,
                      AskForXml({"CreateMultipartUpload", "POST", url, false, {{"uploads", ""}}}));
  return Upload{url, reply["UploadId"]};
}

absl::StatusOr<std::vector<Upload>> Upload::ListUnder(const std::string& prefix) {
  DT_ASSIGN_OR_RETURN(
      const std::vector<Xml> records,
      AllPages({"ListMultipartUploads",
                "GET",
                prefix,
                true,
                {{"uploads", ""}, {"prefix", std::string(KeyOf(prefix))}}},
               {"Upload"},
               {{"key-marker", "NextKeyMarker"}, {"upload-id-marker", "NextUploadIdMarker"}}));
  std::vector<Upload> uploads;
  uploads.reserve(records.size());
  for (const Xml& record : records)
    uploads.push_back({UrlBeside(prefix, record["Key"]), record["UploadId"]});
  return uploads;
}

absl::StatusOr<std::string> Upload::PutPart(int64_t part, std::string_view bytes) const {
  DT_ASSIGN_OR_RETURN(Reply reply, Send({"UploadPart",
                                         "PUT",
                                         url,
                                         false,
                                         {{"partNumber", absl::StrCat(part + 1)}, {"uploadId", id}},
                                         {},
                                         bytes}));
  return reply.headers["etag"];
}

absl::Status Upload::Complete(const std::vector<std::string>& etags) const {
  std::string parts =
      R"(<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">)";
  for (size_t i = 0; i < etags.size(); ++i)
    absl::StrAppend(&parts, "<Part><PartNumber>", i + 1, "</PartNumber><ETag>", etags[i],
                    "</ETag></Part>");
  parts += "</CompleteMultipartUpload>";
  return Send({"CompleteMultipartUpload", "POST", url, false, {{"uploadId", id}}, {}, parts})
      .status();
}

absl::Status Upload::Abort() const {
  return UnlessMissing(
      Send({"AbortMultipartUpload", "DELETE", url, false, {{"uploadId", id}}}).status());
}

}  // namespace dtensor::s3
