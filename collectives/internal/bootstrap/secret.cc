#include "dtensor/collectives/internal/bootstrap/secret.h"

#include <fcntl.h>
#include <sodium.h>
#include <sys/stat.h>

#include <cstring>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "dtensor/base/internal/descriptor.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/launcher.h"

namespace dtensor {
namespace {

constexpr size_t kShortestSecret = 16;
constexpr std::string_view kHowToGiveASecret =
    "; set DTENSOR_SECRET alike on every host, for example to the output of 'openssl rand -hex 16'";

void StartSodium() { [[maybe_unused]] static const int started = sodium_init(); }

absl::StatusOr<std::string> CheckedSecret(std::string_view secret, std::string_view origin) {
  secret = absl::StripAsciiWhitespace(secret);
  if (secret.size() >= kShortestSecret) return std::string(secret);
  return Invalid(origin, " has fewer than ", kShortestSecret, " characters", kHowToGiveASecret);
}

// Of several hosts that try at once, one wins, and no reader sees half a file.
void MakeSecretFile(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  const std::string temporary = path.string() + "." + RandomToken();
  const std::string text = RandomToken() + "\n";
  const Descriptor file(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (write(file.file(), text.data(), text.size()) == std::ssize(text) && fsync(file.file()) == 0)
    std::filesystem::create_hard_link(temporary, path, ignored);
  unlink(temporary.c_str());
}

absl::StatusOr<std::string> ReadSecretFile(const std::string& path) {
  if (access(path.c_str(), F_OK) != 0) MakeSecretFile(path);
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat about{};
  char text[4096];
  const ssize_t size =
      file && fstat(file.file(), &about) == 0 ? read(file.file(), text, sizeof(text)) : -1;
  if (size < 0) {
    return Invalid("hosts need a secret to meet, and ", Quoted(path),
                   " can't be made or read: ", std::strerror(errno), kHowToGiveASecret);
  }
  if (about.st_uid != geteuid() || (about.st_mode & 077) != 0) {
    return absl::PermissionDeniedError(absl::StrCat("other users may read or change ", Quoted(path),
                                                    "; remove it", kHowToGiveASecret,
                                                    " if that recurs"));
  }
  return CheckedSecret({text, static_cast<size_t>(size)}, Quoted(path));
}

}  // namespace

absl::StatusOr<std::string> FindSecret(const std::string& given) {
  if (!given.empty()) return CheckedSecret(given, "the secret");
  if (const auto secret = EnvironmentVariable("DTENSOR_SECRET"))
    return CheckedSecret(*secret, "DTENSOR_SECRET");
  if (const auto home = EnvironmentVariable("HOME"))
    return ReadSecretFile(absl::StrCat(*home, "/.config/dtensor/secret"));
  return Invalid("hosts need a secret to meet, and there is no HOME to keep one in",
                 kHowToGiveASecret);
}

std::string RandomToken() {
  StartSodium();
  char bytes[kSecretBytes / 2];
  randombytes_buf(bytes, sizeof(bytes));
  return absl::BytesToHexString({bytes, sizeof(bytes)});
}

std::string Digest(std::initializer_list<std::string_view> parts) {
  StartSodium();
  std::string joined;
  for (const std::string_view part : parts) absl::StrAppend(&joined, part.size(), ":", part);
  std::string digest(kSecretBytes, '\0');
  crypto_generichash(reinterpret_cast<unsigned char*>(digest.data()), digest.size(),
                     reinterpret_cast<const unsigned char*>(joined.data()), joined.size(), nullptr,
                     0);
  return digest;
}

}  // namespace dtensor
