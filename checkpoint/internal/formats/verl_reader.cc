// Reads a folder as verl saves FSDP: a model, an optimiser and an extra file for each rank.

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/numbers.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"
#include "dtensor/checkpoint/internal/formats/format.h"
#include "dtensor/checkpoint/internal/formats/optimizer_entries.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"

namespace dtensor::checkpoint {
namespace {

// In the order in which the optimiser numbers them: buffers are not sharded, and tied weights count
// once.
absl::StatusOr<std::vector<std::string>> ParameterNames(const std::string& model_file) {
  ExtentStore scratch(FileSet::Mode::kRead);
  DT_ASSIGN_OR_RETURN(const FileListing listing, ListFile(model_file, scratch));
  std::vector<std::string> names;
  std::set<std::pair<int, int64_t>> places;
  for (const FileEntry& entry : listing.entries) {
    if (entry.shard != nullptr && places.emplace(entry.part.extent, entry.part.start).second)
      names.push_back(entry.item.name);
  }
  return names;
}

// Gives "state.3.exp_avg" its parameter's name, so that it can follow that. The numbers stay unless
// there is one group with all parameters, whose shapes agree.
void NameParameters(const std::vector<std::string>& names, const std::vector<Item>& model,
                    std::vector<Item>& state) {
  const auto groups = std::ranges::find(state, "param_groups", &Item::name);
  if (groups == state.end() || !groups->read_plain) return;
  const PlainValue plain = groups->read_plain().value_or(PlainValue());
  const PlainValue* numbers =
      plain.items.size() == 1 ? plain.items.front().Find("params") : nullptr;
  if (numbers == nullptr || numbers->items.size() != names.size()) return;
  std::vector<Item> named;
  for (Item item : state) {
    if (item.name == "param_groups") continue;
    const auto* key = item.path.size() > 2 ? std::get_if<std::string>(&item.path[1]) : nullptr;
    size_t number = 0;
    if (key == nullptr || !absl::SimpleAtoi(*key, &number) || number >= names.size()) return;
    const Item* parameter = FindItem(model, names[number]);
    if (parameter == nullptr ||
        (item.is_tensor() && NumElements(item.shape) > 1 && item.shape != parameter->shape))
      return;
    item.path[1] = names[number];
    named.push_back(UnderOptimizer(std::move(item), {}));
  }
  AddParameterGroups(plain, {names}, named);
  state = std::move(named);
}

absl::Status AddEachRanks(const Paths& paths, const std::string& key, Contents& contents) {
  PartMaps maps;
  for (size_t rank = 0; rank < paths.size(); ++rank) {
    DT_ASSIGN_OR_RETURN(FileListing listing, ListFile(paths[rank], *contents.store));
    for (FileEntry& entry : listing.entries) {
      contents.items.push_back(UnderOptimizer(WholeItem(std::move(entry), *contents.store, maps),
                                              {key, absl::StrCat("rank_", rank)}));
    }
  }
  return absl::OkStatus();
}

absl::Status AddOptimiser(const Paths& paths, const Paths& models, const SourceOptions& options,
                          Contents& contents) {
  // FSDP1's is flat, and means nothing without its ranks.
  if (!HoldsSavedShards(paths.front())) return AddEachRanks(paths, "flat", contents);
  Contents state;
  state.store = contents.store;
  DT_RETURN_IF_ERROR(ReadBareRanks(paths, {{.first_replica = options.open.first_replica}}, state));
  DT_RETURN_IF_ERROR(AsDamage(SortItems(contents.items)));
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> names, ParameterNames(models.front()));
  NameParameters(names, contents.items, state.items);
  for (Item& item : state.items)
    contents.items.push_back(item.name.starts_with("optimizer.")
                                 ? std::move(item)
                                 : UnderOptimizer(std::move(item), {}));
  return absl::OkStatus();
}

absl::StatusOr<Paths> FindVerl(const Folder& folder, bool /*has_layout*/) {
  return folder.Find({"model_world_size_+([0-9])_rank_+([0-9]).pt"});
}

absl::Status ReadVerl(const FoundFiles& found, const SourceOptions& options, Contents& contents) {
  DT_RETURN_IF_ERROR(kLooseFiles.read(found, options, contents));
  if (options.leaves_training_files) return absl::OkStatus();
  contents.root_files = "huggingface";
  contents.outdated_files.emplace_back("fsdp_config.json");
  const Folder folder(std::filesystem::path(found.paths.front()).parent_path());
  DT_ASSIGN_OR_RETURN(const Paths models, SortRankFiles(found.paths));
  for (const std::string kind : {"optim", "extra_state"}) {
    Paths paths = folder.Find({(kind + "_world_size_+([0-9])_rank_+([0-9]).pt").c_str()});
    if (paths.empty()) continue;
    DT_ASSIGN_OR_RETURN(paths, SortRankFiles(paths));
    absl::Status status = CheckNamesShowNoMore(paths, false);
    if (status.ok())
      status = kind == "optim" ? AddOptimiser(paths, models, options, contents)
                               : AddEachRanks(paths, kind, contents);
    if (status.ok()) continue;
    // The model is good without it.
    contents.items.push_back(UnderOptimizer(
        {.name = kind,
         .problem =
             Damaged(status.message(), "; drop 'optimizer.*' with --transform to do without")},
        {}));
    for (const std::string& path : paths)
      contents.outdated_files.push_back(std::filesystem::path(path).filename());
  }
  return absl::OkStatus();
}

}  // namespace

const Format kVerl = {FindVerl, nullptr, ReadVerl, CheckNamesShowNoMore};

}  // namespace dtensor::checkpoint
