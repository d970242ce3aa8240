#include "dtensor/checkpoint/internal/upload_job.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::checkpoint {

UploadJob::UploadJob(Workers workers, const Output& output, const Contents& contents,
                     StreamingOptions streaming)
    : workers_(workers),
      output_(output),
      contents_(contents),
      streaming_(std::move(streaming)),
      parts_(output, contents.items) {}

UploadJob::~UploadJob() {
  if (folder_ && !is_kept_) folder_->Abandon();
}

absl::Status UploadJob::ShareUploads() {
  const std::string own =
      folder_ ? absl::StrJoin(VectorOf(folder_->uploads(), &s3::Upload::id), "\n") : "";
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> all, workers_.Gather(own));
  const std::vector<std::string> ids = absl::StrSplit(all[0], '\n');
  for (int file = 0; file < std::ssize(output_.files()); ++file)
    uploads_.push_back({output_.store().files().path(file), ids[file]});
  return absl::OkStatus();
}

absl::Status UploadJob::Begin(Staging::Options options, const std::vector<Companion>& companions,
                              const std::function<absl::Status()>& may_go_on) {
  constexpr std::chrono::milliseconds kJournalInterval(200);
  const std::string& destination = output_.place().staged;
  DT_RETURN_IF_ERROR(
      workers_.Agree(parts_.ThreadsFor(streaming_, contents_.store->costs()).status()));
  options.is_folder = !output_.place().is_file;
  for (int file = 0; file < std::ssize(output_.files()); ++file)
    options.files.push_back(output_.store().files().path(file));
  const auto begin = [&](absl::FunctionRef<absl::Status()> tell_others) {
    return folder_.emplace(destination, options).Begin(companions, [&] {
      DT_RETURN_IF_ERROR(tell_others());
      return may_go_on ? may_go_on() : absl::OkStatus();
    });
  };
  DT_RETURN_IF_ERROR(workers_.OnFirstRank(begin));
  DT_RETURN_IF_ERROR(ShareUploads());
  // A journal holds only for these very uploads.
  const std::string url = UploadFolder::JournalUrl(destination, workers_.rank());
  journal_ = std::make_unique<Journal>(
      options.job + absl::StrJoin(VectorOf(uploads_, &s3::Upload::id), ""), *contents_.store,
      output_.store(),
      options.job.empty() ? Journal::Save()
                          : [url](const std::string& text) { return s3::Put(url, text); },
      kJournalInterval);
  if (options.job.empty()) return absl::OkStatus();
  const absl::StatusOr<std::string> earlier = s3::GetWhole(url);
  if (earlier.ok()) journal_->Resume(*earlier);
  return workers_.Agree(absl::IsNotFound(earlier.status()) ? absl::OkStatus() : earlier.status());
}

absl::Status UploadJob::Upload(const std::vector<int>& files, const StreamingOptions& streaming) {
  absl::Status status = parts_.Run(files, uploads_, *contents_.store, journal(), streaming);
  // Once an upload is completed, none of its parts can be sent again.
  if (!absl::IsUnavailable(status)) status.Update(journal().SaveNow());
  return status;
}

absl::Status UploadJob::Commit(const absl::Status& own,
                               absl::FunctionRef<absl::Status()> may_go_on) {
  DT_RETURN_IF_ERROR(workers_.Agree(own));
  DT_RETURN_IF_ERROR(workers_.Combine(journal().writes()));
  DT_ASSIGN_OR_RETURN(
      const std::vector<std::string> lists,
      workers_.Gather(absl::StrJoin(journal().notes(), "\n", absl::PairFormatter(" "))));
  std::map<std::string, std::string> etags;
  for (const std::string& list : lists) {
    for (const std::string_view line : absl::StrSplit(list, '\n', absl::SkipEmpty()))
      etags.insert(
          std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits(' ', 1))));
  }
  std::vector<UploadFolder::DataFile> files;
  for (int file = 0; file < std::ssize(output_.files()); ++file) {
    files.push_back({{}, output_.files()[file].bytes});
    for (int64_t part = parts_.PartsOf(file).begin; part < parts_.PartsOf(file).end; ++part)
      files.back().etags.push_back(etags[absl::StrCat(part)]);
  }
  DT_RETURN_IF_ERROR(workers_.Agree(may_go_on()));
  DT_RETURN_IF_ERROR(workers_.Agree(
      folder_ ? folder_->Commit(files, output_.MakeIndex(journal().writes())) : absl::OkStatus()));
  Keep();
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
