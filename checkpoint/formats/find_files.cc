#include "dtensor/checkpoint/formats/find_files.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/formats/file_entry.h"
#include "dtensor/checkpoint/formats/rank_file_names.h"
#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/checkpoint/formats/readers.h"
#include "dtensor/checkpoint/storage/model_files.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;
using Found = FoundFiles;
using Paths = std::vector<std::string>;

constexpr const char* kShardPattern = "shard-[0-9]*-model-*.safetensors";

std::string NameOf(const std::string& path) { return fs::path(path).filename(); }

class Folder {
 public:
  explicit Folder(const std::string& path) : path_(path.empty() ? "." : path) {
    std::error_code error;
    for (fs::directory_iterator entry(path_, error), end; !error && entry != end;
         entry.increment(error)) {
      (IsFolder(entry->path()) ? folders_ : files_).push_back(entry->path());
    }
    if (error) status_ = Invalid("can't list ", Quoted(path_), ": ", error.message());
    std::ranges::sort(files_);
    std::ranges::sort(folders_);
  }

  const std::string& path() const { return path_; }
  const absl::Status& status() const { return status_; }
  const Paths& folders() const { return folders_; }

  Paths Find(FilePatterns patterns) const {
    Paths found = files_;
    std::erase_if(found,
                  [&](const std::string& file) { return !MatchesAny(NameOf(file), patterns); });
    return found;
  }

  Paths FindWeights(FilePatterns patterns = {"*.safetensors", "*.bin", "*.pt", "*.pth",
                                             "*.ckpt"}) const {
    Paths found = Find(patterns);
    std::erase_if(found,
                  [](const std::string& file) { return NameOf(file) == "training_args.bin"; });
    return found;
  }

  // A folder often has the same weights in both kinds of file.
  Paths FindWeightsOfOneKind() const {
    const Paths found = FindWeights({"*.safetensors"});
    return found.empty() ? FindWeights() : found;
  }

 private:
  std::string path_;
  absl::Status status_;
  Paths files_;
  Paths folders_;
};

bool IsOurManifest(const std::string& path) {
  std::string start(256, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return absl::StrContains(start, kRanksFormat);
}

absl::StatusOr<Found> FindDcp(const Folder& folder) {
  if (Paths whole = folder.Find({".metadata"}); !whole.empty())
    return Found{Found::Kind::kDcp, whole};
  const Paths each = folder.Find({"__[0-9]*.metadata"});
  if (each.empty()) {
    return Damaged(Quoted(folder.path()),
                   " has .distcp files but no .metadata, which is hidden and "
                   "written last; copy it too, or save again");
  }
  for (const std::string& data : folder.Find({"__[0-9]*_*.distcp"})) {
    const std::string own = data.substr(0, data.rfind('_')) + ".metadata";
    if (!std::ranges::binary_search(each, own)) return Damaged(Quoted(own), " is missing");
  }
  if (const auto gap = FindGap(each, 0)) return Damaged(Quoted(*gap), " is missing");
  return Found{Found::Kind::kDcp, each};
}

absl::StatusOr<Found> FindInFolder(const Folder& folder, bool has_layout) {
  DT_RETURN_IF_ERROR(folder.status());
  if (const Paths manifest = folder.Find({kManifestName});
      !manifest.empty() &&
      (IsOurManifest(manifest[0]) || !folder.Find({"rank-*.safetensors"}).empty())) {
    return Found{Found::Kind::kRanks, manifest};
  }
  if (!folder.Find({".metadata", "__[0-9]*.metadata", "*.distcp"}).empty()) return FindDcp(folder);

  if (Paths shards = folder.Find({kShardPattern}); !shards.empty())
    return Found{Found::Kind::kFiles, shards};
  for (const char* usual :
       {"model.safetensors.index.json", "model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors",
        "pytorch_model.bin.index.json", "pytorch_model.bin", "*.index.json",
        "adapter_model.safetensors", "adapter_model.bin", "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin"}) {
    const Paths found = folder.Find({usual});
    if (found.empty()) continue;
    if (!found[0].ends_with(".json")) return Found{Found::Kind::kFiles, found};
    if (found.size() == 1) return Found{Found::Kind::kIndex, found};
    return Invalid(Quoted(folder.path()), " has several indexes; name one, like ",
                   Quoted(found[0]));
  }
  // A trainer may save each rank's optimiser and other state beside its model.
  if (Paths model = folder.FindWeights({"model*rank*"});
      !model.empty() && HoldsSavedShards(model[0]))
    return Found{Found::Kind::kFiles, model};
  Paths weights = folder.FindWeightsOfOneKind();
  if (!weights.empty()) return Found{Found::Kind::kFiles, weights};

  // Megatron gives each rank a folder.
  for (const std::string& inner : folder.folders()) {
    if (!has_layout && NameOf(inner) != "sharded" && !NamesARank(NameOf(inner))) continue;
    std::ranges::move(Folder(inner).FindWeightsOfOneKind(), std::back_inserter(weights));
  }
  if (!weights.empty()) return Found{Found::Kind::kFiles, weights};
  Paths others = folder.folders();
  std::erase_if(others, [](auto& inner) { return NamesARank(NameOf(inner)); });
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

absl::StatusOr<Found> FindByName(const std::string& path) {
  const std::string name = NameOf(path);
  std::error_code error;
  if (!fs::exists(path, error)) {
    if (Paths matches = Expand(path); !matches.empty() && matches[0] != path)
      return Found{Found::Kind::kFiles, matches};
  }
  DT_RETURN_IF_ERROR(File::OpenForReading(path).status());
  if (name.ends_with(".index.json")) return Found{Found::Kind::kIndex, {path}};
  if (name == kManifestName) return Found{Found::Kind::kRanks, {path}};
  if (MatchesAny(name, {".metadata", "*.metadata", "*.distcp"})) {
    return Invalid(Quoted(path), " is one file of a DCP; name its folder");
  }
  return Found{Found::Kind::kFiles, {path}};
}

}  // namespace

absl::StatusOr<FoundFiles> FoundFiles::At(const std::string& path, bool has_layout) {
  DT_ASSIGN_OR_RETURN(Found found,
                      IsFolder(path) ? FindInFolder(Folder(path), has_layout) : FindByName(path));
  if (found.kind != Kind::kFiles) return found;
  const std::string name = NameOf(found.paths[0]);
  if (MatchesAny(name, {kShardPattern})) found.kind = Kind::kShards;
  found.has_usual_name =
      found.paths.size() == 1
          ? MatchesAny(name, {"model.safetensors", "pytorch_model.bin", "adapter_model.*"})
          : MatchesAny(name, {"*model-[0-9]*-of-[0-9]*"});
  return found;
}

bool IsFolder(const std::string& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

Paths WeightsIn(const std::string& folder) { return Folder(folder).FindWeights(); }

}  // namespace dtensor::checkpoint
