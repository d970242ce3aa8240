#include "dtensor/checkpoint/internal/storage/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <random>

#include "dtensor/base/internal/descriptor.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/remote_file.h"

namespace dtensor {
namespace {

std::string FolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder.string();
}

std::string TemporaryPathBeside(const std::string& path) {
  return absl::StrCat(FolderOf(path), "/.dtensor-", getpid(), "-", std::random_device()(), ".tmp");
}

std::string LinkTo(int descriptor) { return absl::StrCat("/proc/self/fd/", descriptor); }

File::Version VersionOf(const struct stat& about) {
  return {static_cast<int64_t>(about.st_dev),
          static_cast<int64_t>(about.st_ino),
          about.st_size,
          about.st_mtim.tv_sec,
          about.st_mtim.tv_nsec,
          about.st_ctim.tv_sec,
          about.st_ctim.tv_nsec};
}

File::Version VersionOf(const s3::Object& object) {
  const auto hash = [](std::string_view text) {
    return static_cast<int64_t>(Hasher().AddBytes(text).value());
  };
  return {0, hash(object.url), object.size, hash(object.etag)};
}

// A disk's number may change when its host restarts.
void NoteOpened(const File::Version& version) {
  PathScope::NoteVersion(
      {reinterpret_cast<const char*>(&version[1]), sizeof(version) - sizeof(version[0])});
}

}  // namespace

absl::Status CopyPermissions(const std::string& model, const std::string& path) {
  struct stat about{};
  if (stat(model.c_str(), &about) != 0) return absl::OkStatus();
  // Another group must not gain what was meant for the model's.
  if (chown(path.c_str(), -1, about.st_gid) != 0) about.st_mode &= ~S_IRWXG | about.st_mode << 3;
  // These two come from file systems that have no permissions.
  return chmod(path.c_str(), about.st_mode & 03777) == 0 || errno == EPERM || errno == ENOTSUP
             ? absl::OkStatus()
             : WriteError(model);
}

absl::Status File::CheckUnchanged(const std::string& path, const Version& version) {
  std::optional<Version> found;
  if (s3::IsUrl(path)) {
    PathScope scope;
    if (const absl::StatusOr<s3::Object> object = scope.Find(path); object.ok())
      found = VersionOf(*object);
    DT_RETURN_IF_ERROR(scope.status());
  } else if (struct stat about{}; stat(path.c_str(), &about) == 0) {
    found = VersionOf(about);
  }
  if (found == version) return absl::OkStatus();
  return Damaged(Quoted(path),
                 found && (*found)[2] < version[2] ? " changed, and was truncated" : " changed",
                 " while it was being read; wait until its writer has finished, or read a copy");
}

absl::Status WriteError(const std::string& path) {
  return absl::Status(errno == ENOSPC || errno == EDQUOT ? absl::StatusCode::kResourceExhausted
                                                         : absl::StatusCode::kUnavailable,
                      absl::StrCat("can't write ", Quoted(path), ": ", std::strerror(errno)));
}

void SyncFolder(const std::string& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) fsync(folder.file());
}

absl::StatusOr<File> File::OpenForReading(const std::string& path) {
  if (s3::IsUrl(path)) {
    DT_ASSIGN_OR_RETURN(s3::Object object, PathScope().Find(path));
    if (object.is_folder) return Invalid(Quoted(path), " is a folder; name a file");
    File file(-1, path);
    NoteOpened(file.version_ = VersionOf(object));
    file.remote_ = std::make_shared<checkpoint::RemoteFile>(std::move(object));
    return file;
  }
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  File file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), path);
  struct stat about{};
  if (file.descriptor_ < 0 || fstat(file.descriptor_, &about) != 0) {
    return Invalid("can't open ", Quoted(path), ": ", std::strerror(errno), "; check the path");
  }
  if (!S_ISREG(about.st_mode)) {
    return Invalid(Quoted(path), S_ISDIR(about.st_mode) ? " is a folder" : " is not a regular file",
                   "; name a file");
  }
  NoteOpened(file.version_ = VersionOf(about));
  return file;
}

absl::StatusOr<File> File::OpenForWriting(const std::string& path, const std::string& shown_as,
                                          bool other_hosts_write_it, unsigned mode) {
  // Unless writes are synchronous, an NFS client widens them to whole pages, over other hosts'
  // bytes.
  struct statfs about{};
  const bool is_exact = other_hosts_write_it && statfs(FolderOf(path).c_str(), &about) == 0 &&
                        about.f_type == NFS_SUPER_MAGIC;
  File file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (is_exact ? O_DSYNC : 0), mode),
            shown_as);
  if (file.descriptor_ < 0) return WriteError(shown_as);
  return file;
}

absl::StatusOr<File> File::CreateTemporary() {
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "dtensor-XXXXXX";
  const int descriptor = error ? -1 : mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) return WithContext(WriteError(path), "set TMPDIR to a folder with room");
  unlink(path.c_str());
  return File(descriptor, path);
}

absl::StatusOr<File> File::CreateInMemory() {
  File file(memfd_create("dtensor", MFD_CLOEXEC), "memory");
  if (file.descriptor_ < 0) return WriteError(file.path_);
  return file;
}

absl::StatusOr<File> File::CreatePending(const std::string& path) {
  if (s3::IsUrl(path))
    return Invalid("only a checkpoint can be written to S3; name a file in place of ",
                   Quoted(path));
  if (struct stat about{}; stat(path.c_str(), &about) == 0 && !S_ISREG(about.st_mode)) {
    File stream(open(path.c_str(), O_WRONLY | O_CLOEXEC), path);
    if (stream.descriptor_ < 0) return WriteError(path);
    stream.is_stream_ = true;
    return stream;
  }
  std::error_code error;
  const std::filesystem::path target = std::filesystem::canonical(path, error);
  const std::string real = error ? path : target.string();
  File unnamed(open(FolderOf(real).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666), real);
  if (unnamed.descriptor_ >= 0 && access(LinkTo(unnamed.descriptor_).c_str(), F_OK) == 0) {
    DT_RETURN_IF_ERROR(CopyPermissions(real, LinkTo(unnamed.descriptor_)));
    return unnamed;
  }
  const std::string temporary = TemporaryPathBeside(real);
  File named(open(temporary.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666), real);
  if (named.descriptor_ < 0) return WriteError(real);
  named.temporary_path_ = temporary;
  DT_RETURN_IF_ERROR(CopyPermissions(real, temporary));
  return named;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_path_.empty()) unlink(temporary_path_.c_str());
}

void File::ExpectReadsAround(const std::vector<int64_t>& offsets) const {
  if (remote_ != nullptr) remote_->ExpectReadsAround(offsets);
}

absl::Status File::Read(int64_t offset, int64_t bytes, void* destination) const {
  if (remote_ != nullptr)
    return PathScope().Note(
        remote_->Read(offset, absl::MakeSpan(static_cast<char*>(destination), bytes)));
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(destination) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Damaged("can't read ", Quoted(path_), ": ", std::strerror(errno));
    if (count == 0) {
      return absl::DataLossError(Quoted(path_) + " was truncated while it was being read");
    }
    done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadText(Range bytes) const {
  std::string text(bytes.size(), '\0');
  DT_RETURN_IF_ERROR(Read(bytes.begin, bytes.size(), text.data()));
  return text;
}

absl::Status File::Write(int64_t offset, int64_t bytes, const void* data) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) return WriteError(path_);
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

void File::Reserve(int64_t bytes) const { fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, 0, bytes); }

bool File::CloneFrom(const File& source) const {
  return ioctl(descriptor_, FICLONE, source.descriptor_) == 0;
}

void File::StartSyncing(int64_t offset, int64_t bytes) const {
  // Whole blocks only, once a write has filled them: the disk is slow at small pieces.
  constexpr int64_t kBlockBytes = 8 << 20;
  const int64_t begin = offset / kBlockBytes * kBlockBytes;
  const int64_t end = (offset + bytes) / kBlockBytes * kBlockBytes;
  if (begin < end) sync_file_range(descriptor_, begin, end - begin, SYNC_FILE_RANGE_WRITE);
}

void File::Discard(Range bytes) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, bytes.begin, bytes.size());
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : WriteError(path_);
}

absl::Status File::Close() {
  return close(std::exchange(descriptor_, -1)) == 0 || errno == EINTR ? absl::OkStatus()
                                                                      : WriteError(path_);
}

absl::Status File::Append(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (count < 0 && errno != EINTR) return WriteError(path_);
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

absl::Status File::Commit() {
  if (is_stream_) return absl::OkStatus();
  DT_RETURN_IF_ERROR(Sync());
  if (temporary_path_.empty()) {
    // A link can't replace a file, and a rename needs a name to start from.
    const std::string temporary = TemporaryPathBeside(path_);
    if (linkat(AT_FDCWD, LinkTo(descriptor_).c_str(), AT_FDCWD, temporary.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      return WriteError(path_);
    }
    temporary_path_ = temporary;
  }
  if (rename(temporary_path_.c_str(), path_.c_str()) != 0) return WriteError(path_);
  temporary_path_.clear();
  SyncFolder(FolderOf(path_));
  return absl::OkStatus();
}

}  // namespace dtensor
