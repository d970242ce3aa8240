// Recognises a checkpoint by the files that it has.

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/match.h"
#include "dtensor/checkpoint/formats/file_entry.h"
#include "dtensor/checkpoint/formats/rank_file_names.h"
#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/checkpoint/formats/readers.h"
#include "dtensor/checkpoint/models/shape_check.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;
using Patterns = std::initializer_list<const char*>;
using Paths = std::vector<std::string>;

constexpr const char* kShardPattern = "shard-[0-9]*-model-*.safetensors";

bool MatchesAny(const std::string& name, Patterns patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* one) { return fnmatch(one, name.c_str(), FNM_PERIOD) == 0; });
}

std::string NameOf(const std::string& path) { return fs::path(path).filename(); }

bool IsFolder(const std::string& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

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

  Paths Find(Patterns patterns) const {
    Paths found = files_;
    std::erase_if(found,
                  [&](const std::string& file) { return !MatchesAny(NameOf(file), patterns); });
    return found;
  }

  Paths FindWeights(Patterns patterns = {"*.safetensors", "*.bin", "*.pt", "*.pth",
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

struct Found {
  enum class Kind : uint8_t { kFiles, kIndex, kDcp, kRanks };

  Kind kind;
  Paths paths;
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
        "pytorch_model.bin.index.json", "pytorch_model.bin", "*.index.json"}) {
    const Paths found = folder.Find({usual});
    if (found.empty()) continue;
    if (!found[0].ends_with(".json")) return Found{Found::Kind::kFiles, found};
    if (found.size() == 1) return Found{Found::Kind::kIndex, found};
    return Invalid(Quoted(folder.path()), " has several indexes; name one, like ",
                   Quoted(found[0]));
  }
  Paths weights = folder.FindWeightsOfOneKind();
  if (!weights.empty()) return Found{Found::Kind::kFiles, weights};

  // Megatron gives each rank a folder.
  for (const std::string& inner : folder.folders()) {
    if (!has_layout && NameOf(inner) != "sharded") continue;
    std::ranges::move(Folder(inner).FindWeightsOfOneKind(), std::back_inserter(weights));
  }
  if (!weights.empty()) return Found{Found::Kind::kFiles, weights};
  return Invalid(Quoted(folder.path()),
                 " has no checkpoint: no .safetensors, .bin, .pt or .pth file, and no DCP",
                 folder.folders().empty()
                     ? ""
                     : "; try a folder inside it, like " + Quoted(folder.folders().back()));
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

absl::Status LoadConfigAndCompanions(const Folder& folder, bool owns_folder,
                                     const std::optional<std::string>& given, Contents& contents) {
  Paths paths = folder.Find({"config.json", "params.json", "*_config.json", "tokenizer*", "*.model",
                             "*.tiktoken", "tekken.json", "vocab.*", "merges.txt",
                             "added_tokens.json", "special_tokens_map.json", "chat_template.*"});
  if (owns_folder) {
    std::ranges::move(
        folder.Find({"*.py", "metadata.json", "README.md", "LICENSE*", "NOTICE*", "USE_POLICY*"}),
        std::back_inserter(paths));
  }
  std::map<std::string, Companion> companions;
  for (const std::string& path : paths) companions[NameOf(path)] = {NameOf(path), path};

  for (const std::string& inner : folder.folders()) {
    if (!owns_folder || !MatchesAny(NameOf(inner), {"tokenizer", "additional_chat_templates"}))
      continue;
    for (const std::string& path : Folder(inner).Find({"*"})) {
      const std::string name = NameOf(inner) + "/" + NameOf(path);
      companions[name] = {name, path};
    }
  }

  if (given && *given != "none") {
    DT_ASSIGN_OR_RETURN(std::string text, WithContext(ReadDocumentFile(*given), "--config"));
    DT_ASSIGN_OR_RETURN(contents.config, WithContext(ModelConfig::Parse(text, *given), "--config"));
    contents.config_is_given = true;
    const std::string name = contents.config->is_params() ? "params.json" : "config.json";
    companions[name] = {name, "", std::move(text)};
  } else if (const Paths beside = folder.Find({"config.json", "params.json"});
             !given && !beside.empty()) {
    // The weights are good without it.
    if (absl::StatusOr<ModelConfig> config = ModelConfig::Load(beside[0]); config.ok()) {
      contents.config = *std::move(config);
    } else {
      contents.warnings.push_back(
          absl::StrCat("the config is not used: ", config.status().message()));
    }
  }
  for (auto& [name, companion] : companions) contents.companions.push_back(std::move(companion));
  return absl::OkStatus();
}

absl::Status Read(const Found& found, const SourceOptions& options, bool is_whole_model,
                  Contents& contents) {
  const bool is_sharded = MatchesAny(NameOf(found.paths[0]), {kShardPattern});
  // A rank with nothing to save writes no file, and one with whole tensors leaves no hole.
  if (const auto gap = is_sharded ? FindGap(found.paths, 1) : std::nullopt) {
    contents.warnings.push_back("there is no " + Quoted(*gap) + ", so tensors may be missing");
  }
  if (found.kind == Found::Kind::kFiles && !is_sharded && !is_whole_model &&
      (options.open.from || options.planned != nullptr)) {
    return ReadBareRanks(found.paths, options, contents);
  }
  if (found.kind == Found::Kind::kFiles && !is_whole_model &&
      MatchesAny(NameOf(found.paths[0]), {"rank[-_][0-9]*"})) {
    if (const auto gap = FindGap(found.paths, 1)) return Damaged(Quoted(*gap), " is missing");
  }
  switch (found.kind) {
    case Found::Kind::kFiles:
      return ReadFiles(found.paths, "", contents);
    case Found::Kind::kIndex:
      return ReadFiles({}, found.paths[0], contents);
    case Found::Kind::kDcp:
      return ReadDcp(found.paths, options.will_read, contents);
    default:
      return ReadRanks(found.paths[0], contents);
  }
}

void WarnOfUnreadWeights(const Folder& folder, Contents& contents) {
  std::set<std::string> read;
  for (int file = 0; file < contents.store->files().size(); ++file)
    read.insert(NameOf(contents.store->files().path(file)));
  Paths unread = folder.FindWeights();
  std::erase_if(unread, [&](const std::string& path) { return read.contains(NameOf(path)); });
  if (!unread.empty())
    contents.warnings.push_back("these are not part of the checkpoint, and are not read: " +
                                ListNames(unread));
}

}  // namespace

absl::StatusOr<Contents> OpenContents(const std::string& path, const SourceOptions& options) {
  const bool is_folder = IsFolder(path);
  const Folder folder(is_folder ? path : fs::path(path).parent_path().string());
  DT_ASSIGN_OR_RETURN(const Found found,
                      is_folder
                          ? FindInFolder(folder, options.open.from || options.planned != nullptr)
                          : FindByName(path));
  Contents contents;
  DT_RETURN_IF_ERROR(LoadConfigAndCompanions(folder, is_folder, options.open.config, contents));
  const std::string name = NameOf(found.paths[0]);
  const bool is_whole_model =
      found.paths.size() == 1
          ? !is_folder || MatchesAny(name, {"model.safetensors", "pytorch_model.bin"})
          : MatchesAny(name, {"*model-[0-9]*-of-[0-9]*"});
  if (is_folder && !MatchesAny(name, {kShardPattern}))
    DT_RETURN_IF_ERROR(CheckSeriesIsWhole(found.paths));
  DT_RETURN_IF_ERROR(Read(found, options, is_whole_model, contents));
  if (is_folder) {
    WarnOfUnreadWeights(folder, contents);
  } else if (found.paths.size() == 1 && MatchesAny(name, {"*rank*[0-9]*", "consolidated.[0-9]*"}) &&
             folder.FindWeights().size() > 1) {
    contents.warnings.push_back(Quoted(path) +
                                " may hold only one rank's part; name its folder to read them all");
  }
  if (is_folder && contents.format == "safetensors") contents.format = "hf";
  DT_RETURN_IF_ERROR(AsDamage(SortItems(contents.items)));
  DT_RETURN_IF_ERROR(CheckShapesAgainstConfig(contents));
  return contents;
}

}  // namespace dtensor::checkpoint
