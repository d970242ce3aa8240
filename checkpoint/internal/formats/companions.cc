#include "dtensor/checkpoint/internal/formats/companions.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <ranges>
#include <set>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/folder.h"
#include "dtensor/checkpoint/internal/formats/step_folders.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"
#include "dtensor/checkpoint/internal/storage/staging.h"

namespace dtensor::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSpecialNames[] = {"adapter_model", "diffusion_pytorch_model"};

bool IsBookkeeping(const std::string& name) {
  return MatchesAny(name, {".@(git|gitattributes|gitignore|gitmodules|hg|hgignore|svn|dvc|jj)",
                           ".@(cache|huggingface|ipynb_checkpoints|DS_Store)", "__pycache__",
                           ".*dtensor-partial"});
}

// The files that a checkpoint was read from.
class ReadFileSet {
 public:
  explicit ReadFileSet(const Contents& contents) {
    const FileSet& files = contents.store->files();
    for (int file = 0; file < files.size(); ++file) {
      const fs::path path = NormalPath(files.path(file));
      if (MatchesAny(path.filename(), {"config.json", "params.json"})) continue;
      paths_.insert(path);
      for (const char* name : kSpecialNames) {
        if (path.filename().string().starts_with(name)) weights_name_ = name;
      }
    }
  }

  const std::string& weights_name() const { return weights_name_; }
  bool Has(const fs::path& path) const { return paths_.contains(NormalPath(path)); }

  // By its path within the source.
  bool IsOtherCopy(const std::string& name) const {
    if (name.starts_with("original/") || name.starts_with("sharded/")) {
      const std::string file = fs::path(name).filename();
      return IsMainWeightsFile(file) ||
             MatchesAny(file, {"model--+([0-9])-of-+([0-9]).safetensors"});
    }
    if (name.find('/') != std::string::npos) return false;
    if (IsWeightsFile(name) || std::ranges::any_of(paths_, [&](const fs::path& read) {
          return read.stem() == fs::path(name).stem() &&
                 MatchesAny(name, {"*.@(safetensors|bin|pt|pth|ckpt)"});
        })) {
      return true;
    }
    if (weights_name_ != "model") {
      return MatchesAny(name, {(weights_name_ + "[.-]*").c_str()});
    }
    return IsConsolidatedFile(name) ||
           MatchesAny(name,
                      {"@(model|pytorch_model).@(fp16|fp32|bf16)*", "@(tf|flax|rust)_model[.-]*",
                       "model*.onnx*", "!(*mmproj*|*[Ll]o[Rr][Aa]*|*adapter*).gguf", "*.tflite",
                       "@(onnx|openvino|coreml)"});
  }

 private:
  std::set<fs::path> paths_;
  std::string weights_name_ = "model";
};

class FolderWalk {
 public:
  explicit FolderWalk(const Contents& contents) : read_(contents) {}

  absl::Status AddFolder(const fs::path& folder, const std::string& prefix) {
    DT_ASSIGN_OR_RETURN(const std::vector<fs::path> entries, ListFolder(folder));
    if (!s3::IsUrl(folder.string()) && access(folder.c_str(), X_OK) != 0)
      return Invalid("can't list ", Quoted(folder.string()), ": ", std::strerror(errno));
    entered_.push_back(RealPath(folder));
    for (const fs::path& entry : entries)
      DT_RETURN_IF_ERROR(Add(entry, prefix + entry.filename().string()));
    entered_.pop_back();
    return absl::OkStatus();
  }

  absl::Status Add(const fs::path& path, const std::string& name) {
    if (read_.Has(path)) return absl::OkStatus();
    const bool is_folder = IsFolder(path);
    if (IsBookkeeping(path.filename()) || (read_.IsOtherCopy(name) && !HoldsWhatIsRead(path)) ||
        (is_folder ? LeadsBack(path) : !IsRegularFile(path))) {
      left_out.push_back(name);
      return absl::OkStatus();
    }
    files[name] = {name, path, "", is_folder};
    if (!is_folder) return absl::OkStatus();
    const size_t before = files.size();
    DT_RETURN_IF_ERROR(AddFolder(path, name + "/"));
    // Such as a rank's folder.
    if (files.size() == before && !EntriesOf(path).empty()) files.erase(name);
    return absl::OkStatus();
  }

  // What is at the root already stays, and other copies of the weights are left out.
  void MoveToRoot(const std::string& folder) {
    for (auto& [name, file] : std::exchange(files, {})) {
      if (name.starts_with(folder + "/")) {
        file.name.erase(0, folder.size() + 1);
        if (IsWeightsFile(file.name) || !files.try_emplace(file.name, file).second)
          left_out.push_back(name);
      } else if (name != folder) {
        files[name] = file;
      }
    }
  }

  std::map<std::string, Companion> files;
  std::vector<std::string> left_out;

 private:
  bool HoldsWhatIsRead(const fs::path& folder) const {
    return std::ranges::any_of(EntriesOf(folder), [&](auto& entry) { return read_.Has(entry); });
  }

  // A link to a folder that is being walked, or that holds one.
  bool LeadsBack(const fs::path& folder) const {
    const std::string real = RealPath(folder);
    return std::ranges::any_of(entered_, [&](const std::string& one) {
      return real == "/" || (one + "/").starts_with(real + "/");
    });
  }

  const ReadFileSet read_;
  std::vector<std::string> entered_;
};

}  // namespace

std::string FolderOfSource(const std::string& source) {
  if (IsFolder(source)) return source;
  fs::path folder = fs::path(source).parent_path();
  // As in 'job/mp_rank_*/model.pt'.
  while (!folder.empty() && !IsFolder(folder) && folder.has_relative_path())
    folder = folder.parent_path();
  return folder.empty() ? "." : folder;
}

absl::StatusOr<Companions> Companions::Of(const std::string& source, const Contents& contents) {
  FolderWalk walk(contents);
  for (const std::string& folder : contents.folders | std::views::reverse) {
    if (&folder == &contents.folders.front() && IsFolder(source)) {
      DT_RETURN_IF_ERROR(walk.AddFolder(folder, ""));
      continue;
    }
    for (const fs::path& entry : EntriesOf(folder)) {
      const std::string name = entry.filename();
      if (IsConfigOrTokenizerFile(name) ||
          MatchesAny(name, {"*_config.json", "tokenizer*", "*.model", "*.tiktoken", "vocab.*",
                            "additional_chat_templates", "huggingface"})) {
        DT_RETURN_IF_ERROR(walk.Add(entry, name));
      }
    }
  }
  for (const std::string& name : contents.outdated_files) {
    if (walk.files.erase(name) > 0) walk.left_out.push_back(name);
  }
  for (const auto& [name, text] : contents.made_files) walk.files[name] = {name, "", text};
  if (!contents.root_files.empty()) walk.MoveToRoot(contents.root_files);
  Companions companions{.left_out = std::move(walk.left_out)};
  for (auto& [name, file] : walk.files) companions.files.push_back(std::move(file));
  return companions;
}

std::string WeightsNameFor(const Contents& contents, const Companions& companions) {
  std::string read = ReadFileSet(contents).weights_name();
  if (read != "model" || (contents.format != "ranks" && contents.format != "dcp")) return read;
  // These formats don't keep the name, but the config shows it.
  const auto has = [&](const char* pattern) {
    return std::ranges::any_of(companions.files,
                               [&](auto& file) { return MatchesAny(file.name, {pattern}); });
  };
  if (has("adapter_config.json") && !has("adapter_model.*")) return kSpecialNames[0];
  return contents.config && contents.config->json().Find("_diffusers_version") ? kSpecialNames[1]
                                                                               : read;
}

void WarnOfUnreadWeights(const std::string& folder, Contents& contents) {
  const ReadFileSet read(contents);
  std::vector<std::string> unread = Folder(folder).FindWeights();
  std::erase_if(unread, [&](const fs::path& path) {
    return read.Has(path) || read.IsOtherCopy(path.filename()) ||
           MatchesAny(path.filename(), {"@(optim|scheduler|scaler|rng_state|extra_state)*"});
  });
  if (!unread.empty()) {
    contents.warnings.push_back("these are not part of the checkpoint, and are not read: " +
                                ListNames(unread));
  }
  if (const std::string step = LatestStepIn(Folder(folder)); !step.empty()) {
    contents.warnings.push_back(
        absl::StrCat("the weights beside 'latest' are read, and not the trainer's own in ",
                     Quoted(step), "; name that folder to read those"));
  }
}

}  // namespace dtensor::checkpoint
