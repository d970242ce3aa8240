#include "dtensor/checkpoint/internal/storage/staging.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <limits>
#include <set>

#include "absl/strings/match.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/file.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"
#include "dtensor/checkpoint/internal/storage/replacing.h"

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

// For an exchange. Afterwards the folder's inode is the one in its name, which tells a later run
// that it holds the old checkpoint and not the new.
std::string SwapNameFor(const fs::path& old) {
  struct stat about{};
  lstat(old.c_str(), &about);
  return absl::StrCat("old-", about.st_ino);
}

bool IsMountPoint(const fs::path& folder) {
  struct stat about{};
  struct stat parent{};
  return lstat(folder.c_str(), &about) == 0 && S_ISDIR(about.st_mode) &&
         stat(folder.parent_path().c_str(), &parent) == 0 &&
         (parent.st_dev != about.st_dev || parent.st_ino == about.st_ino);
}

bool MustStay(const fs::path& folder) {
  return IsMountPoint(folder) || (RealPath(".") + "/").starts_with(folder.string() + "/");
}

std::string HiddenFolderFor(const fs::path& destination) {
  if (MustStay(destination)) return destination / kHiddenSuffix;
  std::string name = destination.filename();
  if (name.size() > 200) name = absl::StrCat(Hasher().AddBytes(name).value());
  return destination.parent_path() / ("." + name + kHiddenSuffix);
}

bool IsEmptyFolder(const fs::path& folder) {
  return IsFolder(folder) && access(folder.c_str(), R_OK) == 0 &&
         std::ranges::all_of(EntriesOf(folder), [](const fs::path& entry) {
           return entry.filename() == kHiddenSuffix || entry.filename() == "lost+found";
         });
}

// One on the file system where the result is staged.
fs::path NearestExistingFolder(const fs::path& real) {
  fs::path folder = fs::path(HiddenFolderFor(real)).parent_path();
  while (access(folder.c_str(), F_OK) != 0 && folder.has_relative_path())
    folder = folder.parent_path();
  return folder;
}

}  // namespace

absl::Status AlreadyThere(const std::string& destination) {
  return Invalid(Quoted(destination),
                 " exists; name another place, or replace it with --overwrite");
}

absl::Status CheckHoldsNoOtherThings(const std::string& folder, const std::string& shown_as) {
  bool has_folders = false;
  for (const fs::path& entry : EntriesOf(folder)) {
    if (MatchesAny(entry.filename(), {"*.@(safetensors|distcp|bin|pt|pth)"}))
      return absl::OkStatus();
    has_folders |= IsFolder(entry);
  }
  if (!has_folders) return absl::OkStatus();
  return Invalid(Quoted(shown_as),
                 " exists and holds other folders, not a checkpoint, so --overwrite won't "
                 "replace it; name a new folder inside it");
}

std::string Staging::JournalPath(const std::string& destination, int rank) {
  return absl::StrCat(HiddenFolderFor(RealPath(destination)), "/journal-", rank);
}

std::string Staging::PathFor(const std::string& destination) {
  // An upload is hidden where it will be.
  if (s3::IsUrl(destination)) return NormalPath(destination);
  return HiddenFolderFor(RealPath(destination)) + "/new";
}

absl::Status Staging::CheckDestination(const std::string& destination, const Options& options) {
  if (destination.empty()) return Invalid("the destination is empty; name a folder or a file");
  // As Python's Path makes of a URL.
  if (absl::StartsWithIgnoreCase(destination, "s3:"))
    return Invalid(
        Quoted(destination),
        " is no URL; write s3://bucket/key as a string, or start a folder's path with ./");
  const fs::path real = RealPath(destination);
  struct stat about{};
  if (lstat(real.c_str(), &about) != 0) return absl::OkStatus();
  if (S_ISDIR(about.st_mode) && !options.is_folder) {
    return Invalid(Quoted(destination),
                   " is a folder, and the result is one file; name another place");
  }
  if (IsEmptyFolder(real)) return absl::OkStatus();
  DT_RETURN_IF_ERROR(CheckHoldsNoOtherThings(real, destination));
  if (!options.overwrite) return AlreadyThere(destination);
  if (!S_ISDIR(about.st_mode) && !S_ISREG(about.st_mode)) {
    return Invalid(Quoted(destination), " is not a file or a folder; name another place");
  }
  if (MustStay(real)) {
    return Invalid(Quoted(destination),
                   IsMountPoint(real) ? " is a mount point" : " holds the current folder",
                   ", so it can't be replaced; name a new folder inside it");
  }
  if (S_ISDIR(about.st_mode) && access(real.c_str(), R_OK | W_OK | X_OK) != 0)
    return WriteError(destination);
  return absl::OkStatus();
}

bool Staging::CanClone(const std::string& destination) {
  if (s3::IsUrl(destination)) return false;
  const fs::path folder = NearestExistingFolder(RealPath(destination));
  const Descriptor first(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  const Descriptor second(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  return ioctl(second.file(), FICLONE, first.file()) == 0;
}

int64_t Staging::FreeBytes(const std::string& destination) {
  if (s3::IsUrl(destination)) return std::numeric_limits<int64_t>::max();
  const fs::path real = RealPath(destination);
  struct statvfs about{};
  statvfs(NearestExistingFolder(real).c_str(), &about);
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

Staging::Staging(std::string destination, const Options& options)
    : destination_(std::move(destination)),
      folder_(HiddenFolderFor(destination_)),
      options_(options) {}

absl::StatusOr<std::unique_ptr<Staging>> Staging::Begin(const std::string& destination,
                                                        const Options& options) {
  std::unique_ptr<Staging> staging(new Staging(RealPath(destination), options));
  // A refusal leaves everything as it was, unless there is something to clear.
  if (!Exists(staging->folder_)) DT_RETURN_IF_ERROR(CheckDestination(destination, options));
  DT_RETURN_IF_ERROR(staging->Lock());
  const bool resumes = staging->TakeOverEarlierRun();
  if (!resumes) DT_RETURN_IF_ERROR(staging->Clear());
  staging->is_kept_ = resumes;
  DT_RETURN_IF_ERROR(CheckDestination(destination, options));
  staging->is_kept_ = false;
  staging->has_resumed_ = resumes;
  if (resumes) return staging;
  // What replaces a private checkpoint must not be readable meanwhile.
  std::error_code error;
  if (Exists(staging->destination_)) {
    fs::permissions(staging->folder_, fs::perms::group_all | fs::perms::others_all,
                    fs::perm_options::remove, error);
  }
  if (options.is_folder && mkdir((staging->folder_ + "/new").c_str(), 0777) != 0) {
    return WriteError(destination);
  }
  if (!options.job.empty()) std::ofstream(staging->folder_ + "/job") << options.job;
  return staging;
}

bool Staging::TakeOverEarlierRun() const {
  std::string job;
  std::ifstream(folder_ + "/job") >> job;
  if (job.empty() || job != options_.job || !std::ranges::all_of(options_.files, Exists))
    return false;
  const std::set<fs::path> files(options_.files.begin(), options_.files.end());
  std::error_code error;
  for (const fs::path& entry : EntriesOf(folder_ + "/new")) {
    if (!error && !files.contains(entry)) fs::remove_all(entry, error);
  }
  return !error;
}

void Staging::ForgetJob() {
  unlink((folder_ + "/job").c_str());
  is_kept_ = false;
}

Staging::~Staging() {
  if (!lock_ || (is_kept_ && Exists(folder_ + "/job"))) return;
  const bool is_clear = Clear().ok();
  if (is_clear) unlink((folder_ + "/lock").c_str());
  lock_ = {};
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
    Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (!lock && errno == ENOENT) continue;
    if (!lock) {
      const absl::Status failure = WriteError(destination_);
      rmdir(folder_.c_str());
      return failure;
    }
    // Any other error means that the file system has no locks.
    if (flock(lock.file(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) break;
    struct stat held{};
    struct stat named{};
    if (fstat(lock.file(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
        held.st_ino == named.st_ino) {
      lock_ = std::move(lock);
      return absl::OkStatus();
    }
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "another process is writing ", Quoted(destination_), "; wait for it, or name another place"));
}

absl::Status Staging::RescueFromReplaced() const {
  for (const fs::path& left : EntriesOf(folder_)) {
    if (left.filename() != "old" && left.filename() != SwapNameFor(left)) continue;
    if (Exists(destination_)) {
      DT_RETURN_IF_ERROR(WithContext(MoveOtherFiles(left, destination_, options_.replaces_config),
                                     "some of your files are still in " + Quoted(left.string())));
    } else if (rename(left.c_str(), destination_.c_str()) != 0) {
      return WriteError(destination_);
    }
  }
  return absl::OkStatus();
}

absl::Status Staging::Clear() const {
  DT_RETURN_IF_ERROR(RescueFromReplaced());
  // It goes first, so that a kill meanwhile leaves nothing that could be resumed.
  unlink((folder_ + "/job").c_str());
  for (const fs::path& left : EntriesOf(folder_)) {
    std::error_code error;
    if (left.filename() != "lock") fs::remove_all(left, error);
    if (error) {
      return absl::UnavailableError(
          absl::StrCat("can't remove ", Quoted(left.string()), ": ", error.message()));
    }
  }
  return absl::OkStatus();
}

absl::Status Staging::Prepare(bool sync) const {
  const std::string built = folder_ + "/new";
  DT_RETURN_IF_ERROR(TakeOverPermissions(destination_, built));
  if (sync) SyncFolder(built);
  return absl::OkStatus();
}

absl::Status Staging::Commit(bool sync) const {
  DT_RETURN_IF_ERROR(MustStay(destination_) ? MoveIn() : Replace());
  DT_RETURN_IF_ERROR(RescueFromReplaced());
  if (!sync) return absl::OkStatus();
  SyncFolder(destination_);
  SyncFolder(fs::path(destination_).parent_path());
  return absl::OkStatus();
}

absl::Status Staging::MoveIn() const {
  if (!IsEmptyFolder(destination_)) return AlreadyThere(destination_);
  std::vector<fs::path> entries = EntriesOf(folder_ + "/new");
  std::ranges::stable_partition(entries, [](auto& one) { return !IsWeightsFile(one.filename()); });
  for (const fs::path& entry : entries) {
    if (rename(entry.c_str(), (destination_ / entry.filename()).c_str()) != 0)
      return WriteError(destination_);
  }
  return absl::OkStatus();
}

absl::Status Staging::Replace() const {
  std::string built = folder_ + "/new";
  if (Rename(built, destination_, kNoReplace)) return absl::OkStatus();
  if (Exists(destination_)) {
    if (!options_.overwrite && !IsEmptyFolder(destination_)) return AlreadyThere(destination_);
    const std::string swapped = folder_ + "/" + SwapNameFor(destination_);
    if (rename(built.c_str(), swapped.c_str()) != 0) return WriteError(destination_);
    built = swapped;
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
