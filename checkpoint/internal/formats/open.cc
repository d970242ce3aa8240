// Opens a checkpoint: finds its files, reads them, and judges whether they are the whole of it.

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/companions.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"
#include "dtensor/checkpoint/internal/formats/format.h"
#include "dtensor/checkpoint/internal/formats/megatron_reader.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"
#include "dtensor/checkpoint/internal/storage/remote_file.h"
#include "dtensor/models/internal/needed_tensors.h"
#include "dtensor/models/internal/shape_check.h"

namespace dtensor::checkpoint {
namespace {

absl::Status LoadConfig(const std::optional<std::string>& given, Contents& contents) {
  contents.ignores_config = given == "none";
  if (given && !contents.ignores_config) {
    DT_ASSIGN_OR_RETURN(contents.config, WithContext(ModelConfig::Load(*given), "--config"));
    contents.config_is_given = true;
    contents.config_name = contents.config->is_params() ? "params.json" : "config.json";
    contents.made_files[contents.config_name] = contents.config->text();
    return absl::OkStatus();
  }
  const auto folder = std::ranges::find_if(
      contents.folders, [](auto& one) { return !ModelConfig::NameIn(one).empty(); });
  if (folder == contents.folders.end()) return absl::OkStatus();
  contents.config_name = ModelConfig::NameIn(*folder);
  const std::string path = std::filesystem::path(*folder) / contents.config_name;
  // It is among the store's files so that a change to it is noticed.
  contents.store->files().Open(contents.store->files().Add(path)).IgnoreError();
  // The weights are good without it.
  if (absl::StatusOr<ModelConfig> config = ModelConfig::Load(path); config.ok()) {
    contents.config = *std::move(config);
  } else if (!contents.ignores_config) {
    contents.warnings.push_back(
        absl::StrCat("the config is not used: ", config.status().message()));
  }
  return absl::OkStatus();
}

absl::Status CheckWhatTrainersSay(const FoundFiles& found, const Contents& contents) {
  if (absl::StrContains(NormalPath(found.paths[0]), "mp_rank_") &&
      contents.model_parallel_size > std::ssize(found.paths)) {
    return Damaged(Quoted(found.paths[0]), " says that the model is cut among ",
                   contents.model_parallel_size, " ranks, so files are missing");
  }
  const std::vector<bool>& stages = contents.has_stage;
  if (const auto lacking = std::find(stages.begin(), stages.end(), false);
      lacking != stages.end()) {
    return Damaged("its mesh has ", stages.size(), " pipeline stages, and the files of stage ",
                   lacking - stages.begin(), " are missing");
  }
  for (const Item& item : contents.items) {
    if (item.is_tensor() && item.problem.ok() && item.name.ends_with(".weight") &&
        item.shape == Shape{0} && !contents.is_own) {
      return Damaged(
          "the values of tensor ", Quoted(item.name),
          " are missing: it is empty, as DeepSpeed ZeRO-3 leaves the weights that it has "
          "cut; name the folder of its step, which has every rank's '*optim_states.pt'");
    }
  }
  return absl::OkStatus();
}

// A file may merely lie beside a model and its config. Or it is all of a result of ours, whose
// index then speaks for it.
bool IsHeldToConfig(const std::string& file) {
  const std::string name = std::filesystem::path(file).filename();
  const std::string folder = FolderOfSource(file);
  if (name == "model.safetensors") {
    const auto index = ReadDocumentFile(folder + "/model.safetensors.index.json");
    return !index.ok() || !IsOwnHfIndex(*index);
  }
  return IsMainWeightsFile(name) ||
         std::ranges::none_of(Folder(folder).FindWeights(), [](const std::filesystem::path& other) {
           return IsMainWeightsFile(other.filename());
         });
}

absl::Status JudgeWholeness(absl::Status names, bool config_is_for_it, const OpenOptions& options,
                            Contents& contents) {
  absl::Status model;
  DT_RETURN_IF_ERROR(CheckShapes(contents, model));
  const NeededTensors needed = CheckNeededTensors(contents);
  model.Update(needed.missing);
  // Replicas may be saved under the names of parts.
  if (model.ok() && needed.has_all) names = absl::OkStatus();
  if (options.partial) return absl::OkStatus();
  if (!model.ok() && names.ok() && !contents.config_is_given &&
      (contents.is_own || !config_is_for_it)) {
    contents.warnings.emplace_back(model.message());
    return absl::OkStatus();
  }
  if (model.ok() && names.ok()) return absl::OkStatus();
  contents.incomplete = Damaged(model.message(), model.ok() || names.ok() ? "" : "; ",
                                names.message(), " (--partial takes it as it is)");
  return absl::OkStatus();
}

// On S3, fetches their headers at once, and not one after another as the readers ask for them.
void FetchHeaders(const std::string& folder) {
  constexpr int64_t kMostFiles = 128, kHeaderBytes = 48 << 10;
  if (!s3::IsUrl(folder)) return;
  std::vector<s3::Object> objects = PathScope().List(folder);
  std::erase_if(objects,
                [](const s3::Object& object) { return !object.url.ends_with(".safetensors"); });
  InParallel(std::min(std::ssize(objects), kMostFiles), [&](int64_t i) {
    std::string start(std::min(objects[i].size / 256, kHeaderBytes), '\0');
    return RemoteFile(objects[i]).Read(0, absl::MakeSpan(start));
  }).IgnoreError();
}

absl::StatusOr<Contents> ReadContents(const std::string& path, const SourceOptions& options) {
  const bool has_layout = options.open.from || options.planned != nullptr;
  DT_ASSIGN_OR_RETURN(const FoundFiles found, FoundFiles::At(path, has_layout));
  const bool is_one_named_file =
      found.are_named && found.format == &kLooseFiles && found.paths.size() == 1;
  if (!found.are_named) FetchHeaders(found.folders.front());
  Contents contents;
  contents.store->takes_first_replica = options.open.first_replica;
  contents.folders = found.folders;
  contents.open_adapter = OpenAdapter;
  DT_RETURN_IF_ERROR(LoadConfig(options.open.config, contents));
  const Format& format = *found.format;
  absl::Status names = format.check_names != nullptr ? format.check_names(found.paths, has_layout)
                                                     : absl::OkStatus();
  const absl::Status read = format.read(found, options, contents);
  // Either explains any other failure.
  DT_RETURN_IF_ERROR(contents.store->files().CheckUnchanged());
  if (!read.ok()) return names.ok() || options.open.partial ? read : names;

  if (!found.are_named && contents.format == "safetensors") contents.format = "hf";
  DT_RETURN_IF_ERROR(AsDamage(SortItems(contents.items)));
  if (!found.are_named) WarnOfUnreadWeights(found.folders.front(), contents);
  ReadMegatronSettings(found.folders.front(), contents);
  // So verl names Megatron's checkpoint.
  if (found.folders.front().ends_with("/dist_ckpt")) contents.root_files = "huggingface";
  names.Update(CheckWhatTrainersSay(found, contents));
  DT_RETURN_IF_ERROR(JudgeWholeness(
      names, !is_one_named_file || !contents.config || IsHeldToConfig(found.paths[0]), options.open,
      contents));
  return contents;
}

}  // namespace

absl::StatusOr<Contents> OpenContents(const std::string& path, const SourceOptions& options) {
  const PathScope scope;
  absl::StatusOr<Contents> contents =
      ReadContents(s3::IsUrl(path) ? NormalPath(path) : path, options);
  DT_RETURN_IF_ERROR(scope.status());
  return contents;
}

absl::StatusOr<std::shared_ptr<const Model>> OpenAdapter(const std::string& folder) {
  DT_ASSIGN_OR_RETURN(Contents contents, OpenContents(folder, {{.config = "none"}}));
  DT_RETURN_IF_ERROR(contents.incomplete);
  Checksums checksums(*contents.store);
  for (int extent = 0; extent < contents.store->extent_count(); ++extent) checksums.Include(extent);
  DT_RETURN_IF_ERROR(checksums.Check());
  return std::make_shared<const Contents>(std::move(contents));
}

}  // namespace dtensor::checkpoint
