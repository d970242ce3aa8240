#include "dtensor/checkpoint/internal/formats/folder.h"

#include <algorithm>
#include <filesystem>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/storage/file.h"

namespace dtensor::checkpoint {

Folder::Folder(const std::string& path) : path_(path.empty() ? "." : path) {
  const auto entries = ListFolder(path_);
  status_ = entries.status();
  if (!entries.ok()) return;
  for (const std::filesystem::path& entry : *entries)
    (IsFolder(entry) ? folders_ : files_).push_back(entry);
}

Paths Folder::Find(FilePatterns patterns) const {
  Paths found = files_;
  std::erase_if(found, [&](const std::filesystem::path& file) {
    return !MatchesAny(file.filename(), patterns);
  });
  return found;
}

Paths Folder::FindWeights(FilePatterns patterns) const {
  Paths found = Find(patterns);
  std::erase_if(found,
                [](const std::string& file) { return file.ends_with("/training_args.bin"); });
  return found;
}

}  // namespace dtensor::checkpoint
