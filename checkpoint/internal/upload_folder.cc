#include "dtensor/checkpoint/internal/upload_folder.h"

#include <algorithm>
#include <random>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/base/json_writer.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"
#include "dtensor/checkpoint/internal/storage/remote_file.h"
#include "dtensor/checkpoint/internal/storage/replacing.h"
#include "dtensor/checkpoint/internal/upload_parts.h"

namespace dtensor::checkpoint {
namespace {

std::string HiddenUrlFor(const std::string& destination) {
  if (s3::KeyOf(destination).empty()) return destination + "/" + kHiddenSuffix;
  const size_t name = destination.rfind('/') + 1;
  return absl::StrCat(destination.substr(0, name), ".", destination.substr(name), kHiddenSuffix);
}

// What makes a folder readable to other programs.
bool IsIndex(const std::filesystem::path& file) {
  return MatchesAny(file.filename(), {".metadata", "manifest.json", "*.index.json"});
}

}  // namespace

absl::Status UploadFolder::CheckDestination(const std::string& destination,
                                            const Staging::Options& options) {
  PathScope scope;
  const bool is_folder = IsFolder(destination), exists = PathExists(destination);
  const bool is_unfinished = is_folder && PathExists(destination + "/" + kCommitMarker);
  const std::vector<std::filesystem::path> entries = EntriesOf(destination);
  DT_RETURN_IF_ERROR(scope.status());
  const auto is_hidden = [](const std::filesystem::path& entry) {
    return entry.filename() == kHiddenSuffix;
  };
  if (!exists || is_unfinished || (is_folder && std::ranges::all_of(entries, is_hidden)))
    return absl::OkStatus();
  if (is_folder != options.is_folder) {
    return Invalid(Quoted(destination),
                   is_folder ? " is a folder, and the result is one file"
                             : " is a file, and the result is a folder",
                   "; name another place");
  }
  DT_RETURN_IF_ERROR(CheckHoldsNoOtherThings(destination, destination));
  return options.overwrite ? absl::OkStatus() : AlreadyThere(destination);
}

std::string UploadFolder::JournalUrl(const std::string& destination, int rank) {
  return absl::StrCat(HiddenUrlFor(destination), "/journal-", rank);
}

UploadFolder::UploadFolder(std::string destination, Staging::Options options)
    : destination_(std::move(destination)),
      hidden_(HiddenUrlFor(destination_)),
      options_(std::move(options)) {}

absl::StatusOr<UploadFolder::Record> UploadFolder::ReadRecord() const {
  const absl::StatusOr<std::string> text = s3::GetWhole(hidden_ + "/job");
  if (absl::IsNotFound(text.status())) return Record();
  DT_RETURN_IF_ERROR(text.status());
  const absl::StatusOr<JsonValue> json = JsonValue::ParseMachineWritten(*text);
  if (!json.ok()) return Record();
  Record record{(*json)["job"].AsString().value_or(""),
                static_cast<Stage>(std::clamp((*json)["stage"].AsInt().value_or(0), 0, 2))};
  if (const auto uploads = (*json)["uploads"].AsObject(); uploads.ok()) {
    for (const auto& [url, id] : *uploads) record.uploads[url] = id.AsString().value_or("");
  }
  if (const auto kept = (*json)["kept"].AsList(); kept.ok()) {
    for (const JsonValue& url : *kept) record.kept.insert(url.AsString().value_or(""));
  }
  // With no marker, the destination is a whole checkpoint, which may be anyone's by now.
  if (record.stage == Stage::kUploading && record.kept.empty()) return record;
  const absl::Status marker = s3::Head(destination_ + "/" + kCommitMarker).status();
  if (absl::IsNotFound(marker)) return Record{record.job, Stage::kUploading, record.uploads};
  DT_RETURN_IF_ERROR(marker);
  return record;
}

absl::Status UploadFolder::WriteRecord() const {
  JsonWriter json;
  json.BeginObject().Field("job", record_.job).Field("stage", static_cast<int>(record_.stage));
  json.Key("kept").BeginList();
  for (const std::string& url : record_.kept) json.String(url);
  json.End().Key("uploads").BeginObject();
  for (const auto& [url, id] : record_.uploads) json.Key(url).String(id);
  return s3::Put(hidden_ + "/job", json.End().End().text());
}

absl::Status UploadFolder::CheckStillInCharge() const {
  const absl::StatusOr<std::string> owner = s3::GetWhole(hidden_ + "/owner");
  if (owner.ok() ? *owner == run_ : !absl::IsNotFound(owner.status())) return owner.status();
  return absl::FailedPreconditionError(
      absl::StrCat("another process has taken over writing ", Quoted(destination_)));
}

// The job's record goes first: without its journals it can't be resumed.
absl::Status UploadFolder::ClearRecords() const {
  DT_RETURN_IF_ERROR(s3::Delete(hidden_ + "/job"));
  DT_ASSIGN_OR_RETURN(const std::vector<s3::Object> records, s3::List(hidden_));
  return InParallel(std::ssize(records), [&](int64_t i) { return s3::Delete(records[i].url); });
}

// By the store's list, since a lost reply may have left an upload whose id nobody knows.
absl::Status UploadFolder::AbortUploads(const Record& of, bool keeps_data_files) const {
  if (of.uploads.empty()) return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(std::vector<s3::Upload> found,
                      s3::Upload::ListUnder(destination_ + (options_.is_folder ? "/" : "")));
  std::erase_if(found, [&](const s3::Upload& upload) {
    const auto known = of.uploads.find(upload.url);
    return known == of.uploads.end() || (keeps_data_files && known->second == upload.id);
  });
  return InParallel(std::ssize(found), [&](int64_t i) { return found[i].Abort(); });
}

absl::StatusOr<bool> UploadFolder::CanResume(const Record& earlier) const {
  if (options_.job.empty() || earlier.job != options_.job) return false;
  DT_ASSIGN_OR_RETURN(const std::vector<s3::Upload> found,
                      s3::Upload::ListUnder(destination_ + (options_.is_folder ? "/" : "")));
  std::set<std::string> ids;
  for (const s3::Upload& upload : found) ids.insert(upload.id);
  PathScope scope;
  if (earlier.stage == Stage::kCompleting) scope.List(destination_);
  // A bucket's rules may have aborted one meanwhile.
  const bool has_all = std::ranges::all_of(options_.files, [&](const std::string& url) {
    const auto known = earlier.uploads.find(url);
    return known != earlier.uploads.end() &&
           (ids.contains(known->second) ||
            (earlier.stage == Stage::kCompleting && IsRegularFile(url)));
  });
  DT_RETURN_IF_ERROR(scope.status());
  return has_all;
}

absl::Status UploadFolder::CheckNothingIsLost(const std::vector<Companion>& companions) const {
  PathScope scope;
  if (scope.List(destination_).empty()) return scope.status();
  for (const Companion& companion : companions) {
    const std::string url = destination_ + "/" + companion.name;
    if (companion.is_folder || !PathExists(url) || IsReplacedWithModels(companion.name)) continue;
    if (companion.path.empty() ? s3::GetWhole(url).value_or("") != companion.text
                               : !HaveSameBytes(companion.path, url))
      return WouldBeLost(url);
  }
  return scope.status();
}

absl::StatusOr<UploadFolder::Waiting> UploadFolder::UploadCompanion(
    const Companion& companion, absl::FunctionRef<absl::Status()> on_block) const {
  constexpr int64_t kMostHeldBytes = 16 << 10;
  Waiting waiting{.upload = {destination_ + "/" + companion.name}, .text = companion.text};
  if (companion.path.empty()) return waiting;
  DT_ASSIGN_OR_RETURN(const File source, File::OpenForReading(companion.path));
  if (source.size() <= kMostHeldBytes) {
    DT_ASSIGN_OR_RETURN(waiting.text, source.ReadStart(source.size()));
    return waiting;
  }
  DT_ASSIGN_OR_RETURN(waiting.upload, s3::Upload::Begin(waiting.upload.url));
  const int64_t size = waiting.file.bytes = source.size(), step = PartBytesFor(size);
  for (int64_t done = 0; done < size; done += step) {
    DT_ASSIGN_OR_RETURN(const std::string part,
                        source.ReadText({done, std::min(done + step, size)}));
    DT_ASSIGN_OR_RETURN(waiting.file.etags.emplace_back(),
                        waiting.upload.PutPart(done / step, part));
    DT_RETURN_IF_ERROR(on_block());
  }
  if (MustNotChange(companion.name))
    DT_RETURN_IF_ERROR(File::CheckUnchanged(source.path(), source.version()));
  return waiting;
}

absl::Status UploadFolder::Begin(const std::vector<Companion>& companions,
                                 absl::FunctionRef<absl::Status()> on_block) {
  // Each holds a part in memory.
  constexpr int kCompanionsAtOnce = 3;
  DT_ASSIGN_OR_RETURN(const Record earlier, ReadRecord());
  DT_ASSIGN_OR_RETURN(const bool resumes, CanResume(earlier));
  if (!resumes || earlier.stage == Stage::kUploading) {
    const PathScope one_listing;
    DT_RETURN_IF_ERROR(CheckDestination(destination_, options_));
    if (options_.is_folder && earlier.stage == Stage::kUploading)
      DT_RETURN_IF_ERROR(CheckNothingIsLost(companions));
  }
  // Only a run that begins writes this, so of two runs the later always stays in charge.
  const std::string run = absl::StrCat(std::random_device()(), "-", std::random_device()());
  DT_RETURN_IF_ERROR(s3::Put(hidden_ + "/owner", run));
  DT_RETURN_IF_ERROR(AbortUploads(earlier, /*keeps_data_files=*/resumes));
  run_ = run;
  has_resumed_ = resumes;
  record_ = resumes ? earlier : Record{.job = options_.job, .kept = earlier.kept};
  std::vector<Companion> files = companions;
  std::erase_if(files, [](const Companion& companion) { return companion.is_folder; });
  for (const Companion& file : files) record_.uploads[destination_ + "/" + file.name];
  for (const std::string& url : options_.files) uploads_.push_back({url, record_.uploads[url]});
  DT_RETURN_IF_ERROR(WriteRecord());
  if (!resumes) {
    DT_RETURN_IF_ERROR(InParallel(std::ssize(uploads_), [&](int64_t i) {
      DT_ASSIGN_OR_RETURN(uploads_[i], s3::Upload::Begin(uploads_[i].url));
      return absl::OkStatus();
    }));
    for (const s3::Upload& upload : uploads_) record_.uploads[upload.url] = upload.id;
    DT_RETURN_IF_ERROR(WriteRecord());
  }
  companions_.resize(files.size());
  const auto on_own_block = [&, own = std::this_thread::get_id()] {
    return std::this_thread::get_id() == own ? on_block() : absl::OkStatus();
  };
  const auto upload = [&](int64_t i) {
    DT_ASSIGN_OR_RETURN(companions_[i], UploadCompanion(files[i], on_own_block));
    return absl::OkStatus();
  };
  return InParallel(std::ssize(files), upload, kCompanionsAtOnce);
}

absl::Status UploadFolder::DeleteOld() {
  PathScope scope;
  std::vector<std::filesystem::path> old = OwnFilesOf(destination_, options_.replaces_config);
  std::erase_if(old,
                [&](const std::filesystem::path& file) { return record_.kept.contains(file); });
  for (const std::filesystem::path& entry : EntriesOf(destination_)) {
    if (IsAddedWeightsFile(entry.filename()) && std::ranges::count(old, entry) == 0)
      record_.kept.insert({entry, entry.parent_path() / "adapter_config.json"});
  }
  DT_RETURN_IF_ERROR(scope.status());
  record_.stage = Stage::kDeletingOld;
  DT_RETURN_IF_ERROR(WriteRecord());
  DT_RETURN_IF_ERROR(s3::Put(destination_ + "/" + kCommitMarker, ""));
  // Configs are told by the weights beside them, so after a kill they must not be left alone.
  const auto turn_of = [](const std::filesystem::path& file) {
    return IsIndex(file) ? 0 : IsConfigOrTokenizerFile(file.filename()) ? 1 : 2;
  };
  for (int turn = 0; turn < 3; ++turn) {
    DT_RETURN_IF_ERROR(InParallel(std::ssize(old), [&](int64_t i) {
      return turn_of(old[i]) == turn ? s3::Delete(old[i]) : absl::OkStatus();
    }));
  }
  DT_RETURN_IF_ERROR(CheckStillInCharge());
  record_.stage = Stage::kCompleting;
  return WriteRecord();
}

absl::Status UploadFolder::Publish(const Waiting& waiting) {
  if (waiting.upload.id.empty()) return s3::Put(waiting.upload.url, waiting.text);
  absl::Status completed = waiting.upload.Complete(waiting.file.etags);
  if (!absl::IsNotFound(completed) || !waiting.has_free_name) return completed;
  // An earlier run has completed it, or an earlier try whose reply was lost.
  const absl::StatusOr<s3::Object> object = s3::Head(waiting.upload.url);
  return object.ok() && object->size == waiting.file.bytes ? absl::OkStatus() : completed;
}

absl::Status UploadFolder::Commit(const std::vector<DataFile>& files,
                                  const std::vector<Companion>& indexes) {
  DT_RETURN_IF_ERROR(CheckStillInCharge());
  {
    const PathScope one_listing;
    if (record_.stage == Stage::kUploading)
      DT_RETURN_IF_ERROR(CheckDestination(destination_, options_));
    if (options_.is_folder && record_.stage != Stage::kCompleting) DT_RETURN_IF_ERROR(DeleteOld());
  }
  // A lone weights file is its own index, so the configs come before it.
  DT_RETURN_IF_ERROR(
      InParallel(std::ssize(companions_), [&](int64_t i) { return Publish(companions_[i]); }));
  DT_RETURN_IF_ERROR(InParallel(std::ssize(files), [&](int64_t i) {
    return Publish({uploads_[i], files[i], "", options_.is_folder || !options_.overwrite});
  }));
  for (const Companion& index : indexes)
    DT_RETURN_IF_ERROR(s3::Put(destination_ + "/" + index.name, index.text));
  if (options_.is_folder) DT_RETURN_IF_ERROR(s3::Delete(destination_ + "/" + kCommitMarker));
  // The checkpoint is in place, and the next run to this destination would clear what these can't.
  AbortUploads(record_, /*keeps_data_files=*/true).IgnoreError();
  ClearRecords().IgnoreError();
  return absl::OkStatus();
}

void UploadFolder::Abandon() {
  if (run_.empty() || record_.stage != Stage::kUploading || !record_.kept.empty() ||
      !CheckStillInCharge().ok())
    return;
  if (AbortUploads(record_, /*keeps_data_files=*/false).ok()) ClearRecords().IgnoreError();
}

}  // namespace dtensor::checkpoint
