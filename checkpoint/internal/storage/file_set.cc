#include "dtensor/checkpoint/internal/storage/file_set.h"

#include <sys/resource.h>

#include <algorithm>

#include "dtensor/base/status_util.h"

namespace dtensor::checkpoint {
namespace {

size_t ShareOfOpenFiles() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 3, 1, 4096);
}

}  // namespace

FileSet::FileSet(Mode mode) : mode_(mode), most_open_(ShareOfOpenFiles()) {}

int FileSet::Add(std::string path, std::string shown_as) {
  if (shown_as.empty()) shown_as = path;
  is_remote_ |= s3::IsUrl(path);
  members_.push_back({.path = std::move(path), .shown_as = std::move(shown_as)});
  return size() - 1;
}

int FileSet::Adopt(std::shared_ptr<File> file, std::string shown_as) {
  members_.push_back({.path = shown_as, .shown_as = std::move(shown_as), .file = std::move(file)});
  return size() - 1;
}

absl::StatusOr<std::shared_ptr<const File>> FileSet::Open(int index) const {
  const std::scoped_lock lock(mutex_);
  Member& member = members_[index];
  if (member.file != nullptr && !member.version) return member.file;
  member.last_use = ++uses_;
  if (member.file != nullptr) {
    if (!member.file->is_remote())
      oldest_first_.splice(oldest_first_.end(), oldest_first_, member.place);
    return member.file;
  }
  CloseIdleFiles(most_open_ - 1);
  DT_ASSIGN_OR_RETURN(File file, mode_ == Mode::kRead
                                     ? File::OpenForReading(member.path)
                                     : File::OpenForWriting(member.path, member.shown_as,
                                                            mode_ == Mode::kWriteWithOtherHosts));
  if (mode_ == Mode::kRead && member.version)
    DT_RETURN_IF_ERROR(File::CheckUnchanged(member.path, *member.version));
  member.version = file.version();
  member.file = std::make_shared<File>(std::move(file));
  // An object takes no descriptor.
  if (!member.file->is_remote()) member.place = oldest_first_.insert(oldest_first_.end(), index);
  return member.file;
}

int64_t FileSet::uses() const {
  const std::scoped_lock lock(mutex_);
  return uses_;
}

absl::Status FileSet::CheckUnchanged(int64_t since) const {
  const std::scoped_lock lock(mutex_);
  const auto counts = [&](const Member& member) {
    return member.last_use > since && member.version;
  };
  // One listing shows a thousand objects.
  PathScope scope;
  const bool lists = is_remote_ && std::ranges::count_if(members_, counts) > 1;
  for (const Member& member : members_) {
    if (!counts(member)) continue;
    if (lists && s3::IsUrl(member.path)) scope.List(member.path.substr(0, member.path.rfind('/')));
    DT_RETURN_IF_ERROR(File::CheckUnchanged(member.path, *member.version));
  }
  return absl::OkStatus();
}

absl::Status FileSet::CloseAll() const {
  const std::scoped_lock lock(mutex_);
  CloseIdleFiles(0);
  return closing_;
}

void FileSet::CloseIdleFiles(size_t most_open) const {
  for (auto place = oldest_first_.begin();
       place != oldest_first_.end() && oldest_first_.size() > most_open;) {
    std::shared_ptr<File>& file = members_[*place].file;
    // Copies are made only under the lock, so a file that nobody else holds stays that way. Taking
    // one more orders this thread after the last holder's use, which reading the count doesn't.
    if (const std::shared_ptr<File> held = file; held.use_count() > 2) {
      ++place;
      continue;
    }
    const std::shared_ptr<File> last = std::move(file);
    closing_.Update(last->Close());
    place = oldest_first_.erase(place);
  }
}

}  // namespace dtensor::checkpoint
