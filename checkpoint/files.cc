#include "dtensor/checkpoint/files.h"

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/storage/file.h"

namespace dtensor {

absl::Status WriteFile(const std::string& path, std::string_view contents) {
  absl::StatusOr<File> file = File::CreatePending(path);
  if (!file.ok())
    return Invalid(file.status().message(), "; name a file in a folder that you can write to");
  DT_RETURN_IF_ERROR(file->Append(contents.data(), std::ssize(contents)));
  return file->Commit();
}

}  // namespace dtensor
