#include "dtensor/checkpoint/internal/output_job.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/disk_journal.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"
#include "dtensor/checkpoint/internal/storage/replacing.h"

namespace dtensor::checkpoint {
namespace {

int64_t SizeOf(const Companion& companion) {
  if (companion.path.empty()) return std::ssize(companion.text);
  return SizeOfFile(companion.path);
}

}  // namespace

OutputJob::OutputJob(Workers workers, std::unique_ptr<Output> output,
                     std::vector<Companion> companions, bool sync)
    : workers_(workers),
      output_(std::move(output)),
      companions_(std::move(companions)),
      sync_(sync),
      checksums_(output_->store()) {}

int64_t OutputJob::BytesNeeded() const {
  int64_t& bytes = bytes_needed_;
  if (bytes > 0) return bytes;
  for (const Output::DataFile& file : output_->files()) bytes += file.same_as < 0 ? file.bytes : 0;
  for (const Companion& companion : companions_) bytes += SizeOf(companion);
  for (const Companion& index : output_->MakeIndex(checksums_)) bytes += SizeOf(index);
  return bytes;
}

absl::Status OutputJob::CheckSpace() const {
  const int64_t free = Staging::FreeBytes(output_->place().destination);
  const ExtentStore& store = output_->store();
  int64_t left = free;
  for (int file = 0; file < std::ssize(output_->files()); ++file) {
    if (output_->files()[file].same_as >= 0) continue;
    if (output_->files()[file].bytes <= left) {
      left -= output_->files()[file].bytes;
      continue;
    }
    std::string context = "the header";
    for (int64_t index = 0, nearest = -1; index < store.extent_count(); ++index) {
      const Extent& extent = store.extent(index);
      if (extent.file != file ||
          (nearest >= 0 && (extent.offset > left || extent.offset < nearest)))
        continue;
      nearest = extent.offset <= left ? extent.offset : 0;
      context = store.TensorOf(index);
    }
    return absl::ResourceExhaustedError(
        absl::StrCat(context, ": can't write ", Quoted(store.files().shown_as(file)),
                     ": No space left on device: the result needs ", FormatBytes(BytesNeeded()),
                     ", and ", FormatBytes(free), " is free"));
  }
  return absl::OkStatus();
}

absl::Status OutputJob::Begin(Staging::Options options,
                              const std::function<absl::Status()>& may_go_on) {
  const OutputPlace& place = output_->place();
  options.is_folder = !place.is_file;
  const auto prepare = [&](OnBlock tell_others) {
    return Prepare(options, [&] {
      DT_RETURN_IF_ERROR(tell_others());
      return may_go_on ? may_go_on() : absl::OkStatus();
    });
  };
  DT_RETURN_IF_ERROR(workers_.OnFirstRank(prepare));
  if (access(place.staged.c_str(), F_OK) == 0) return workers_.Agree(absl::OkStatus());
  return workers_.Agree(Invalid("it doesn't see what rank 0 has begun at ",
                                Quoted(place.destination),
                                "; use a file system that all ranks share"));
}

absl::Status OutputJob::Prepare(Staging::Options options, OnBlock on_block) {
  const OutputPlace& place = output_->place();
  for (int file = 0; file < std::ssize(output_->files()); ++file) {
    if (output_->files()[file].same_as < 0)
      options.files.push_back(output_->store().files().path(file));
  }
  DT_ASSIGN_OR_RETURN(staging_, Staging::Begin(place.destination, options));
  DT_RETURN_IF_ERROR(CheckSpace());
  for (int file = 0; file < std::ssize(output_->files()); ++file) {
    if (output_->files()[file].same_as >= 0) continue;
    DT_ASSIGN_OR_RETURN(const auto opened, output_->store().files().Open(file));
    opened->Reserve(output_->files()[file].bytes);
  }
  for (const Companion& companion : companions_)
    DT_RETURN_IF_ERROR(WriteCompanion(companion, on_block));
  return CheckNothingIsLost(place.destination, place.staged);
}

absl::Status OutputJob::FinishFiles(absl::FunctionRef<bool(int file)> is_own) {
  const FileSet& files = output_->store().files();
  for (int file = 0; file < files.size(); ++file) {
    if (output_->files()[file].same_as >= 0 || !is_own(file)) continue;
    DT_ASSIGN_OR_RETURN(const auto opened, files.Open(file));
    const auto write = [&](int64_t offset, std::string_view text) {
      return opened->Write(offset, std::ssize(text), text.data());
    };
    DT_RETURN_IF_ERROR(output_->ForEachFrame(file, {0, INT64_MAX}, checksums_, write));
  }
  if (sync_) DT_RETURN_IF_ERROR(SyncFiles(files));
  return files.CloseAll();
}

absl::Status OutputJob::Commit(const absl::Status& own,
                               absl::FunctionRef<absl::Status()> may_go_on) {
  DT_RETURN_IF_ERROR(workers_.Agree(own));
  DT_RETURN_IF_ERROR(workers_.OnFirstRank(
      [&](OnBlock tell_others) { return WriteDuplicatesAndIndex(tell_others); }));
  DT_RETURN_IF_ERROR(workers_.Agree(may_go_on()));
  return workers_.Agree(workers_.rank() == 0 ? staging_->Commit(sync_) : absl::OkStatus());
}

absl::Status OutputJob::WriteDuplicatesAndIndex(OnBlock on_block) const {
  const FileSet& files = output_->store().files();
  for (int file = 0; file < files.size(); ++file) {
    const Output::DataFile& data = output_->files()[file];
    if (data.same_as < 0) continue;
    // Some file systems have no hard links.
    if (!data.is_link || link(files.path(data.same_as).c_str(), files.path(file).c_str()) != 0)
      DT_RETURN_IF_ERROR(WriteCompanion({data.name, files.path(data.same_as)}, on_block));
  }
  for (const Companion& index : output_->MakeIndex(checksums_))
    DT_RETURN_IF_ERROR(WriteCompanion(index, on_block));
  staging_->ForgetJob();
  return staging_->Prepare(sync_);
}

absl::Status OutputJob::WriteCompanion(const Companion& companion, OnBlock on_block) const {
  const OutputPlace& place = output_->place();
  const std::filesystem::path path = place.staged + "/" + companion.name;
  const std::string shown_as = place.destination + "/" + companion.name;
  // A copy is no more public than its source.
  struct stat about{.st_mode = 0666};
  if (stat(companion.path.c_str(), &about) != 0 && companion.is_folder)
    about.st_mode = S_IFDIR | 0777;
  const unsigned mode = (about.st_mode & 0777) | S_IRUSR | S_IWUSR;
  if (S_ISDIR(about.st_mode))
    return mkdir(path.c_str(), mode | S_IXUSR) == 0 ? absl::OkStatus() : WriteError(shown_as);

  DT_ASSIGN_OR_RETURN(File file, File::OpenForWriting(path, shown_as, false, mode));
  if (companion.path.empty()) {
    DT_RETURN_IF_ERROR(file.Append(companion.text.data(), std::ssize(companion.text)));
  } else {
    constexpr int64_t kBlockBytes = 2 << 20;
    DT_ASSIGN_OR_RETURN(const File source, File::OpenForReading(companion.path));
    const int64_t cloned = file.CloneFrom(source) ? source.size() : 0;
    for (int64_t done = cloned; done < source.size(); done += kBlockBytes) {
      DT_ASSIGN_OR_RETURN(const std::string block,
                          source.ReadText({done, std::min(done + kBlockBytes, source.size())}));
      DT_RETURN_IF_ERROR(file.Append(block.data(), std::ssize(block)));
      if (sync_) file.StartSyncing(done, std::ssize(block));
      DT_RETURN_IF_ERROR(on_block());
    }
    if (MustNotChange(companion.name))
      DT_RETURN_IF_ERROR(File::CheckUnchanged(source.path(), source.version()));
  }
  if (sync_) DT_RETURN_IF_ERROR(file.Sync());
  for (auto folder = path.parent_path(); sync_ && folder != place.staged;
       folder = folder.parent_path())
    SyncFolder(folder);
  return file.Close();
}

}  // namespace dtensor::checkpoint
