// Recognises the formats whose files are plain safetensors or torch.save files.

#include <algorithm>
#include <filesystem>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/format.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"

namespace dtensor::checkpoint {
namespace {

constexpr const char* kShardPattern = "shard-[0-9]*-model-*.safetensors";

absl::StatusOr<Paths> FindShards(const Folder& folder, bool /*has_layout*/) {
  return folder.Find({kShardPattern});
}

absl::Status ReadShards(const FoundFiles& found, const SourceOptions& /*options*/,
                        Contents& contents) {
  return ReadFiles(found.paths, "", contents);
}

absl::Status CheckShardNames(const Paths& paths, bool has_layout) {
  // A file with only whole tensors leaves no hole.
  if (const auto gap = FindGap(paths, 1)) return Damaged(Quoted(*gap), " is missing");
  if (Folder(std::filesystem::path(paths.back()).parent_path()).Find({kShardPattern}).size() >
      paths.size())
    return Damaged("the shards beside ", Quoted(paths.back()), " are missing; name their folder");
  return CheckNamesShowNoMore(paths, has_layout);
}

// Files with no index are then read as loose ones.
absl::StatusOr<Paths> FindUsualNames(const Folder& folder, bool /*has_layout*/) {
  for (const char* usual :
       {"model.safetensors.index.json", "model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors",
        "pytorch_model.bin.index.json", "pytorch_model.bin", "*.index.json",
        "adapter_model.safetensors", "adapter_model.bin", "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin"}) {
    Paths found = folder.Find({usual});
    if (!found.empty()) return found;
  }
  return Paths();
}

absl::Status ReadIndexed(const FoundFiles& found, const SourceOptions& /*options*/,
                         Contents& contents) {
  if (found.paths.size() > 1)
    return Invalid("there are several indexes; name one, like ", Quoted(found.paths[0]));
  return ReadFiles({}, found.paths[0], contents);
}

// A folder often has the same weights in both kinds of file.
Paths FindWeightsOfOneKind(const Folder& folder) {
  const Paths found = folder.FindWeights({"*.safetensors"});
  return found.empty() ? folder.FindWeights() : found;
}

absl::StatusOr<Paths> FindLooseFiles(const Folder& folder, bool has_layout) {
  // A trainer may save each rank's optimiser and other state beside its model.
  if (Paths model = folder.FindWeights({"model*rank*"});
      !model.empty() && HoldsSavedShards(model[0]))
    return model;
  Paths weights = FindWeightsOfOneKind(folder);
  if (!weights.empty()) return weights;
  // Megatron gives each rank a folder.
  for (const std::string& inner : folder.folders()) {
    const std::string name = std::filesystem::path(inner).filename();
    if (has_layout || name == "sharded" || NamesARank(name))
      std::ranges::move(FindWeightsOfOneKind(Folder(inner)), std::back_inserter(weights));
  }
  return weights;
}

bool AreNamedAsAWholeModel(const Paths& paths) {
  const std::string name = std::filesystem::path(paths[0]).filename();
  return paths.size() == 1
             ? MatchesAny(name, {"model.safetensors", "pytorch_model.bin", "adapter_model.*"})
             : MatchesAny(name, {"*model-[0-9]*-of-[0-9]*"});
}

absl::Status ReadLooseFiles(const FoundFiles& found, const SourceOptions& given,
                            Contents& contents) {
  for (const std::string& file : found.paths) {
    if (given.open.partial ||
        !MatchesAny(std::filesystem::path(file).filename(), {"*zero_pp_rank_*"}))
      continue;
    contents.incomplete =
        Damaged(Quoted(file),
                " is one rank's part of a DeepSpeed ZeRO checkpoint, and the weights are "
                "missing from it; name the folder with every rank's '*optim_states.pt' (--partial "
                "takes it as it is)");
  }
  if (AreNamedAsAWholeModel(found.paths) || (found.are_named && found.paths.size() == 1))
    return ReadFiles(found.paths, "", contents);
  const bool has_shards = found.paths.size() > 1 && HoldsSavedShards(found.paths[0]);
  SourceOptions options = given;
  if (has_shards) options.planned = nullptr;
  return has_shards || options.open.from || options.planned != nullptr
             ? ReadBareRanks(found.paths, options, contents)
             : ReadFiles(found.paths, "", contents);
}

}  // namespace

const Format kShardedSafetensors = {FindShards, kShardPattern, ReadShards, CheckShardNames};
const Format kHuggingFace = {FindUsualNames, "*.index.json", ReadIndexed};
const Format kLooseFiles = {FindLooseFiles, "*", ReadLooseFiles, CheckNamesShowNoMore};

}  // namespace dtensor::checkpoint
