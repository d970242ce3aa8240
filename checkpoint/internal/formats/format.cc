#include "dtensor/checkpoint/internal/formats/format.h"

#include <algorithm>
#include <filesystem>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/companions.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"
#include "dtensor/checkpoint/internal/formats/step_folders.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"

namespace dtensor::checkpoint {
namespace {

// The first that a folder has is taken.
constexpr const Format* kFormats[] = {&kRanksWithManifest,
                                      &kDistributedCheckpoint,
                                      &kShardedSafetensors,
                                      &kHuggingFace,
                                      &kZero,
                                      &kMegatronRanks,
                                      &kVerl,
                                      &kLooseFiles};

const Format* FormatOfFile(const std::filesystem::path& first) {
  // The last takes any name.
  return *std::find_if(std::begin(kFormats), std::end(kFormats) - 1, [&](const Format* one) {
    return one->first_file != nullptr && MatchesAny(first.filename(), {one->first_file});
  });
}

absl::Status CheckIsNotBeingReplaced(const std::string& folder) {
  if (!s3::IsUrl(folder) || Folder(folder).Find({kCommitMarker}).empty()) return absl::OkStatus();
  return Damaged(Quoted(folder),
                 " is unfinished: a run is putting it in place, or was stopped while it did; wait, "
                 "or run that command again");
}

absl::StatusOr<FoundFiles> FindInFolder(const Folder& folder, bool has_layout, int depth) {
  constexpr int kDeepest = 3;
  DT_RETURN_IF_ERROR(folder.status());
  DT_RETURN_IF_ERROR(CheckIsNotBeingReplaced(folder.path()));
  for (const Format* format : kFormats) {
    DT_ASSIGN_OR_RETURN(Paths paths, format->find_in(folder, has_layout));
    // A trainer's folder has other files that might be taken for weights, such as its random state.
    if (format == &kLooseFiles && depth < kDeepest) {
      DT_ASSIGN_OR_RETURN(const std::string step, FindStepFolder(folder, paths));
      if (!step.empty()) {
        DT_ASSIGN_OR_RETURN(FoundFiles found, FindInFolder(Folder(step), has_layout, depth + 1));
        found.folders.push_back(folder.path());
        return found;
      }
    }
    if (paths.empty()) continue;
    if (format->first_file != nullptr) format = FormatOfFile(paths[0]);
    FoundFiles found{format, std::move(paths), false, {folder.path()}};
    if (std::string run = depth == 0 ? FindRunFolder(folder.path()) : ""; !run.empty())
      found.folders.push_back(std::move(run));
    return found;
  }
  Paths others = folder.folders();
  std::erase_if(others,
                [](const std::filesystem::path& inner) { return NamesARank(inner.filename()); });
  return Invalid(Quoted(folder.path()),
                 " has no checkpoint: no .safetensors, .bin, .pt or .pth file, and no DCP",
                 others.empty() ? "" : "; try a folder inside it, like " + Quoted(others.back()));
}

absl::StatusOr<Paths> FindByName(const std::string& path) {
  if (!PathExists(path)) {
    if (Paths matches = PathsMatching(path); !matches.empty() && matches[0] != path) return matches;
  }
  DT_RETURN_IF_ERROR(File::OpenForReading(path).status());
  return Paths{path};
}

}  // namespace

absl::StatusOr<FoundFiles> FoundFiles::At(const std::string& path, bool has_layout) {
  if (IsFolder(path)) return FindInFolder(Folder(path), has_layout, 0);
  DT_RETURN_IF_ERROR(CheckIsNotBeingReplaced(FolderOfSource(path)));
  DT_ASSIGN_OR_RETURN(const Paths paths, FindByName(path));
  return FoundFiles{FormatOfFile(paths[0]), paths, true, {FolderOfSource(path)}};
}

}  // namespace dtensor::checkpoint
