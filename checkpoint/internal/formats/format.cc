#include "dtensor/checkpoint/internal/formats/format.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"

namespace dtensor::checkpoint {
namespace {

// The first that a folder has is taken.
constexpr const Format* kFormats[] = {&kRanksWithManifest, &kDistributedCheckpoint,
                                      &kShardedSafetensors, &kHuggingFace, &kLooseFiles};

absl::StatusOr<Paths> FindInFolder(const Folder& folder, bool has_layout) {
  DT_RETURN_IF_ERROR(folder.status());
  for (const Format* format : kFormats) {
    absl::StatusOr<Paths> found = format->find_in(folder, has_layout);
    if (!found.ok() || !found->empty()) return found;
  }
  Paths others = folder.folders();
  std::erase_if(others,
                [](const std::filesystem::path& inner) { return NamesARank(inner.filename()); });
  return Invalid(Quoted(folder.path()),
                 " has no checkpoint: no .safetensors, .bin, .pt or .pth file, and no DCP",
                 others.empty() ? "" : "; try a folder inside it, like " + Quoted(others.back()));
}

Paths Expand(const std::string& pattern) {
  glob_t matches{};
  Paths paths;
  if (glob(pattern.c_str(), 0, nullptr, &matches) == 0) {
    paths.assign(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  }
  globfree(&matches);
  return paths;
}

absl::StatusOr<Paths> FindByName(const std::string& path) {
  if (std::error_code error; !std::filesystem::exists(path, error)) {
    if (Paths matches = Expand(path); !matches.empty() && matches[0] != path) return matches;
  }
  DT_RETURN_IF_ERROR(File::OpenForReading(path).status());
  return Paths{path};
}

}  // namespace

absl::StatusOr<FoundFiles> FoundFiles::At(const std::string& path, bool has_layout) {
  const bool is_folder = IsFolder(path);
  DT_ASSIGN_OR_RETURN(Paths paths,
                      is_folder ? FindInFolder(Folder(path), has_layout) : FindByName(path));
  const std::string name = std::filesystem::path(paths[0]).filename();
  // The last takes any name.
  const auto* const format =
      std::find_if(std::begin(kFormats), std::end(kFormats) - 1,
                   [&](const Format* one) { return MatchesAny(name, {one->first_file}); });
  return FoundFiles{*format, std::move(paths), !is_folder};
}

}  // namespace dtensor::checkpoint
