#include "dtensor/checkpoint/storage/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <limits>

#include "dtensor/checkpoint/storage/file.h"
#include "dtensor/tensor/hash.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;

// The flags of renameat2, which the oldest C library that we build for doesn't declare.
constexpr unsigned kNoReplace = 1;
constexpr unsigned kExchange = 2;

bool Rename(const std::string& from, const std::string& to, unsigned flags) {
  return syscall(SYS_renameat2, AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flags) == 0;
}

bool Exists(const std::string& path) {
  struct stat about{};
  return lstat(path.c_str(), &about) == 0;
}

std::string HiddenFolderFor(const fs::path& destination) {
  std::string name = destination.filename();
  if (name.size() > 200) name = absl::StrCat(Hasher().AddBytes(name).value());
  return destination.parent_path() / ("." + name + ".dtensor-partial");
}

// Such as the folder of a whole training run: it has folders, and no weights of its own.
bool HoldsOtherThings(const fs::path& folder) {
  bool has_folders = false;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    for (const char* weights : {".safetensors", ".distcp", ".bin", ".pt", ".pth"}) {
      if (entry->path().extension() == weights) return false;
    }
    has_folders |= entry->is_directory(error);
  }
  return has_folders;
}

absl::Status AlreadyThere(const std::string& destination) {
  return Invalid(Quoted(destination),
                 " exists; name another place, or replace it with --overwrite");
}

}  // namespace

std::string RealPath(const std::string& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  fs::path real = fs::weakly_canonical(absolute, error);
  if (error) real = absolute.lexically_normal();
  return real.has_filename() ? real : real.parent_path();
}

std::string Staging::PathFor(const std::string& destination) {
  return HiddenFolderFor(RealPath(destination)) + "/new";
}

absl::Status Staging::CheckDestination(const std::string& destination, bool overwrite) {
  if (destination.empty()) return Invalid("the destination is empty; name a folder or a file");
  const fs::path real = RealPath(destination);
  struct stat about{};
  if (lstat(real.c_str(), &about) != 0) return absl::OkStatus();
  if (HoldsOtherThings(real)) {
    return Invalid(Quoted(destination),
                   " exists and holds other folders, not a checkpoint, so --overwrite won't "
                   "replace it; name a new folder inside it");
  }
  if (!overwrite) return AlreadyThere(destination);
  if (!S_ISDIR(about.st_mode) && !S_ISREG(about.st_mode)) {
    return Invalid(Quoted(destination), " is not a file or a folder; name another place");
  }
  struct stat parent{};
  const bool is_mount_point = S_ISDIR(about.st_mode) &&
                              stat(real.parent_path().c_str(), &parent) == 0 &&
                              (parent.st_dev != about.st_dev || parent.st_ino == about.st_ino);
  if (is_mount_point || (RealPath(".") + "/").starts_with(real.string() + "/")) {
    return Invalid(Quoted(destination),
                   is_mount_point ? " is a mount point" : " holds the current folder",
                   ", so it can't be replaced; name a new folder inside it");
  }
  return absl::OkStatus();
}

int64_t Staging::FreeBytes(const std::string& destination) {
  const fs::path real = RealPath(destination);
  struct statvfs about{};
  fs::path existing = real.parent_path();
  while (statvfs(existing.c_str(), &about) != 0 && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  // Some network file systems give no sizes.
  if (about.f_blocks == 0) return std::numeric_limits<int64_t>::max();
  auto bytes = static_cast<int64_t>(about.f_bavail * about.f_frsize);
  std::error_code error;
  for (fs::recursive_directory_iterator left(HiddenFolderFor(real), error), end;
       !error && left != end; left.increment(error)) {
    if (struct stat file{}; lstat(left->path().c_str(), &file) == 0) bytes += file.st_blocks * 512;
  }
  return bytes;
}

Staging::Staging(std::string destination, bool overwrite)
    : destination_(std::move(destination)),
      folder_(HiddenFolderFor(destination_)),
      overwrite_(overwrite) {}

absl::StatusOr<std::unique_ptr<Staging>> Staging::Begin(const std::string& destination,
                                                        bool is_folder, bool overwrite) {
  std::unique_ptr<Staging> staging(new Staging(RealPath(destination), overwrite));
  // A refusal leaves everything as it was, unless there is something to clear.
  if (!Exists(staging->folder_)) DT_RETURN_IF_ERROR(CheckDestination(destination, overwrite));
  DT_RETURN_IF_ERROR(staging->Lock());
  DT_RETURN_IF_ERROR(staging->Clear());
  DT_RETURN_IF_ERROR(CheckDestination(destination, overwrite));
  if (is_folder && mkdir((staging->folder_ + "/new").c_str(), 0777) != 0) {
    return WriteError(destination);
  }
  return staging;
}

Staging::~Staging() {
  if (lock_ < 0) return;
  const bool is_clear = Clear().ok();
  if (is_clear) unlink((folder_ + "/lock").c_str());
  close(lock_);
  if (is_clear) rmdir(folder_.c_str());
}

absl::Status Staging::Lock() {
  const std::string path = folder_ + "/lock";
  // A run that is ending removes the lock and the folder at any moment.
  for (int attempt = 0; attempt < 10; ++attempt) {
    std::error_code error;
    fs::create_directories(folder_, error);
    if (error) {
      errno = error.value();
      return WriteError(destination_);
    }
    if (fs::is_symlink(folder_, error)) {
      return Invalid(Quoted(folder_), " is a link, where dtensor keeps unfinished work; remove it");
    }
    const int lock = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (lock < 0 && errno == ENOENT) continue;
    if (lock < 0) {
      const absl::Status failure = WriteError(destination_);
      rmdir(folder_.c_str());
      return failure;
    }
    // Any other error means that the file system has no locks.
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      close(lock);
      break;
    }
    struct stat held{};
    struct stat named{};
    if (fstat(lock, &held) == 0 && stat(path.c_str(), &named) == 0 && held.st_ino == named.st_ino) {
      lock_ = lock;
      return absl::OkStatus();
    }
    close(lock);
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "another process is writing ", Quoted(destination_), "; wait for it, or name another place"));
}

absl::Status Staging::Clear() const {
  const std::string old = folder_ + "/old";
  if (Exists(old) && !Exists(destination_) && rename(old.c_str(), destination_.c_str()) != 0) {
    return WriteError(destination_);
  }
  for (const std::string& left : {old, folder_ + "/new"}) {
    std::error_code error;
    fs::remove_all(left, error);
    if (error) {
      return absl::UnavailableError(
          absl::StrCat("can't remove ", Quoted(left), ": ", error.message()));
    }
  }
  return absl::OkStatus();
}

absl::Status Staging::Commit(bool sync) {
  if (sync) SyncFolder(folder_ + "/new");
  DT_RETURN_IF_ERROR(Replace());
  if (sync) SyncFolder(fs::path(destination_).parent_path());
  return absl::OkStatus();
}

absl::Status Staging::Replace() const {
  const std::string built = folder_ + "/new";
  if (Rename(built, destination_, kNoReplace)) return absl::OkStatus();
  if (Exists(destination_)) {
    if (!overwrite_) return AlreadyThere(destination_);
    if (Rename(built, destination_, kExchange)) return absl::OkStatus();
    // NFS can't exchange. After a kill between the two renames, Clear puts the old one back.
    if (rename(destination_.c_str(), (folder_ + "/old").c_str()) != 0) {
      return WriteError(destination_);
    }
  }
  return rename(built.c_str(), destination_.c_str()) == 0 ? absl::OkStatus()
                                                          : WriteError(destination_);
}

}  // namespace dtensor::checkpoint
