// The store in a shared folder.

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/internal/descriptor.h"
#include "dtensor/collectives/internal/bootstrap/secret.h"
#include "dtensor/collectives/internal/bootstrap/store_values.h"
#include "dtensor/collectives/store.h"

namespace dtensor {
namespace {

absl::Status FolderError(const std::string& path) {
  return absl::UnavailableError(
      absl::StrCat("the store in ", Quoted(path), ": ", std::strerror(errno)));
}

class FolderStore final : public Store {
 public:
  FolderStore(std::string path, Descriptor folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}

  absl::Status Set(std::string_view key, std::string_view value, Timeout /*timeout*/) override {
    const std::string temporary = RandomToken();
    const Descriptor file = Open(temporary, O_WRONLY | O_CREAT | O_EXCL);
    ssize_t size = file ? 0 : -1;
    while (size >= 0 && !value.empty()) {
      size = write(file.file(), value.data(), value.size());
      value.remove_prefix(std::max<ssize_t>(size, 0));
    }
    if (size >= 0 &&
        renameat(folder_.file(), temporary.c_str(), folder_.file(), NameOf(key).c_str()) == 0)
      return absl::OkStatus();
    absl::Status failure = FolderError(path_);
    unlinkat(folder_.file(), temporary.c_str(), 0);
    return failure;
  }

  absl::StatusOr<std::string> Get(std::string_view key, Timeout timeout) override {
    Deadline deadline(timeout);
    do {
      // NFS remembers that a name was absent, until its folder is opened again.
      Open(".", O_RDONLY);
      const Descriptor file = Open(NameOf(key), O_RDONLY);
      if (file) return ReadAll(file);
      if (errno != ENOENT && errno != ESTALE) return FolderError(path_);
    } while (deadline.Nap());
    return KeyIsAbsentError(key);
  }

  absl::StatusOr<int64_t> Add(std::string_view key, int64_t amount, Timeout timeout) override {
    const Descriptor lock = Open(NameOf(key) + ".lock", O_RDWR | O_CREAT);
    if (!lock) return FolderError(path_);
    struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    for (Deadline deadline(timeout); fcntl(lock.file(), F_OFD_SETLK, &whole) != 0;) {
      if (errno != EAGAIN && errno != EACCES) return FolderError(path_);
      if (!deadline.Nap())
        return absl::DeadlineExceededError("the key " + Quoted(key) + " stays locked");
    }
    const absl::StatusOr<std::string> value = Get(key, {});
    if (!value.ok() && !absl::IsDeadlineExceeded(value.status())) return value.status();
    DT_ASSIGN_OR_RETURN(const int64_t sum, AddToValue(value.value_or(""), amount));
    DT_RETURN_IF_ERROR(Set(key, absl::StrCat(sum), timeout));
    return sum;
  }

 private:
  static std::string NameOf(std::string_view key) { return absl::BytesToHexString(Digest({key})); }

  Descriptor Open(const std::string& name, int flags) const {
    return Descriptor(openat(folder_.file(), name.c_str(), flags | O_CLOEXEC, 0600));
  }

  absl::StatusOr<std::string> ReadAll(const Descriptor& file) const {
    std::string value;
    for (char buffer[64 << 10];;) {
      const ssize_t size = read(file.file(), buffer, sizeof(buffer));
      if (size < 0) return FolderError(path_);
      if (size == 0) return value;
      value.append(buffer, size);
    }
  }

  const std::string path_;
  // Kept open, so that nobody can put another in its place.
  const Descriptor folder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenFolderStore(const std::string& path) {
  if (path.empty()) return Invalid("the store's path is empty; name a folder");
  std::error_code ignored;
  std::filesystem::create_directories(path, ignored);
  const std::string own = absl::StrCat(path, "/dtensor-store-", geteuid());
  if (mkdir(own.c_str(), 0700) != 0 && errno != EEXIST) return FolderError(path);
  Descriptor folder(open(own.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat about{};
  if (!folder || fstat(folder.file(), &about) != 0) return FolderError(own);
  if (about.st_uid != geteuid() || (about.st_mode & 077) != 0) {
    return absl::PermissionDeniedError("other users may enter " + Quoted(own) +
                                       "; remove it, or name another folder");
  }
  return std::make_unique<FolderStore>(own, std::move(folder));
}

}  // namespace dtensor
