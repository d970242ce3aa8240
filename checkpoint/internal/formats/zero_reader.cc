// Reads DeepSpeed ZeRO. Each rank has a part of flat buffers, of f32 weights and of their state. In
// stages 1 and 2 a group's parameters lie end to end, and the buffer is cut. In stage 3 each
// parameter is cut, and a rank's parts lie end to end.

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/file_entry.h"
#include "dtensor/checkpoint/internal/formats/format.h"
#include "dtensor/checkpoint/internal/formats/optimizer_entries.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"
#include "dtensor/checkpoint/internal/storage/flat_values.h"
#include "dtensor/models/internal/casting.h"

namespace dtensor::checkpoint {
namespace {

// One file's entries, by name.
class SavedFile {
 public:
  static absl::StatusOr<SavedFile> List(const std::string& path, ExtentStore& store) {
    DT_ASSIGN_OR_RETURN(FileListing listing, ListFile(path, store));
    SavedFile file;
    for (FileEntry& entry : listing.entries)
      file.entries.emplace(absl::StripPrefix(entry.item.name, "optimizer_state_dict."),
                           std::move(entry));
    return file;
  }

  const FileEntry* Find(const std::string& name) const {
    const auto found = entries.find(name);
    return found != entries.end() ? &found->second : nullptr;
  }
  // None if there is none.
  PlainValue Plain(const std::string& name) const {
    const FileEntry* entry = Find(name);
    return entry != nullptr && entry->item.read_plain
               ? entry->item.read_plain().value_or(PlainValue())
               : PlainValue();
  }

  std::map<std::string, FileEntry> entries;
};

// One kind of flat buffer, such as the weights or a moment, on all ranks.
struct Buffers {
  const StoredType* type = nullptr;
  // By the buffer's number, and then by rank. Each is what has not been taken yet.
  std::vector<std::vector<FlatRun>> left;
};

struct Parameter {
  std::string name;
  Shape shape;
  // The elements between it and the next, in stages 1 and 2.
  int64_t padding = 0;
};

absl::StatusOr<std::vector<Parameter>> ParametersIn(const PlainValue& shapes) {
  std::vector<Parameter> parameters;
  for (size_t at = 0; at + 1 < shapes.items.size(); at += 2) {
    Parameter& parameter = parameters.emplace_back(shapes.items[at].text);
    for (const PlainValue& size : shapes.items[at + 1].items) parameter.shape.push_back(size.bits);
    DT_RETURN_IF_ERROR(AsDamage(CheckShape(parameter.shape, DType::kF64)));
  }
  return parameters;
}

class ZeroReader {
 public:
  explicit ZeroReader(Contents& contents) : contents_(contents), store_(*contents.store) {}

  absl::Status Read(const Paths& optimisers, const Paths& models) {
    ranks_ = std::ssize(optimisers);
    DT_ASSIGN_OR_RETURN(model_, SavedFile::List(models.front(), store_));
    for (const std::string& path : optimisers) {
      DT_ASSIGN_OR_RETURN(SavedFile file, SavedFile::List(path, store_));
      if (&path == &optimisers.front()) DT_RETURN_IF_ERROR(Describe(file, path));
      DT_RETURN_IF_ERROR(WithContext(AddBuffers(file, &path - optimisers.data()), Quoted(path)));
      if (&path == &optimisers.front()) first_ = std::move(file);
    }
    for (const std::string& path : absl::MakeConstSpan(models).subspan(1)) store_.files().Add(path);
    DT_RETURN_IF_ERROR(AddTrained());
    DT_RETURN_IF_ERROR(AddFrozen(models));
    DT_RETURN_IF_ERROR(AddRestOfModule());
    for (const char* name : {"lr_scheduler", "global_steps"}) {
      if (PlainValue value = model_.Plain(name); value.kind != PlainValue::Kind::kNone)
        contents_.items.push_back(EntryUnderOptimizer(std::move(value), {name}));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Describe(const SavedFile& file, const std::string& path) {
    is_stage_3_ = file.Find("fp32_flat_groups.0") != nullptr;
    // The last is of an elastic checkpoint.
    for (const char* table :
         {"base_optimizer_state.", "base_optimizer_state.state.", "optimizer_state_dict.state."}) {
      const auto found = file.entries.lower_bound(absl::StrCat(table, "0."));
      if (found != file.entries.end() && found->first.starts_with(absl::StrCat(table, "0.")))
        state_table_ = table;
    }
    PlainValue counts = file.Plain("partition_count");
    if (counts.items.empty()) counts.items = {counts};
    if (std::ranges::count(counts.items, counts.items.front()) != std::ssize(counts.items) ||
        file.Find("ds_zero_partition_groups") != nullptr ||
        !model_.Plain("num_experts").items.empty())
      return Invalid(Quoted(path),
                     " is of DeepSpeed's expert parallelism, which dtensor can't merge; use its "
                     "ds_to_universal");
    if (counts.items.front().bits != ranks_) {
      return Damaged(Quoted(path), " is one of ", counts.items.front().bits,
                     " ranks' files of ZeRO, and there ", ranks_ == 1 ? "is " : "are ", ranks_,
                     "; files are missing, or of another save");
    }
    const std::vector<PlainValue> paddings = file.Plain("param_alignment_paddings").items;
    for (const PlainValue& shapes : model_.Plain("param_shapes").items) {
      const size_t group = groups_.size();
      DT_ASSIGN_OR_RETURN(groups_.emplace_back(), ParametersIn(shapes));
      for (size_t at = 0; group < paddings.size() &&
                          at < std::min(paddings[group].items.size(), groups_[group].size());
           ++at)
        groups_[group][at].padding = std::max<int64_t>(paddings[group].items[at].bits, 0);
    }
    if (groups_.empty())
      return Damaged("the model's file beside ", Quoted(path), " has no param_shapes");
    const std::vector<PlainValue> tied = model_.Plain("shared_params").items;
    for (size_t at = 0; at + 1 < tied.size(); at += 2)
      aliases_.emplace(tied[at + 1].text, tied[at].text);
    return absl::OkStatus();
  }

  static absl::Status AddBuffer(const FileEntry& entry, size_t number, size_t rank,
                                Buffers& buffers) {
    DT_RETURN_IF_ERROR(entry.item.problem);
    if (buffers.type == nullptr) buffers.type = entry.item.type;
    if (buffers.left.size() <= number) buffers.left.resize(number + 1);
    if (entry.item.type != buffers.type || entry.part.strides != nullptr ||
        entry.part.decoded != nullptr || !entry.item.is_tensor() ||
        buffers.left[number].size() != rank)
      return Damaged(Quoted(entry.item.name), " is not like the other ranks'");
    buffers.left[number].push_back(
        {entry.part.extent, entry.part.start, NumElements(entry.item.shape)});
    return absl::OkStatus();
  }

  absl::Status AddBuffers(const SavedFile& file, size_t rank) {
    const char* weights = is_stage_3_ ? "fp32_flat_groups." : "single_partition_of_fp32_groups.";
    for (size_t number = 0; const FileEntry* entry = file.Find(absl::StrCat(weights, number));
         ++number) {
      DT_RETURN_IF_ERROR(AddBuffer(*entry, number, rank, buffers_[""]));
      const std::string prefix = absl::StrCat(state_table_, number, ".");
      for (auto state = file.entries.lower_bound(prefix);
           state != file.entries.end() && state->first.starts_with(prefix); ++state) {
        const std::string key = state->first.substr(prefix.size());
        if (state->second.item.is_tensor() && state->second.item.shape.size() == 1 && key != "step")
          DT_RETURN_IF_ERROR(AddBuffer(state->second, number, rank, buffers_[key]));
      }
    }
    return absl::OkStatus();
  }

  // Moves up to `count` elements from `from` to the runs, or to the padding if there are none.
  int64_t Take(FlatRun& from, int64_t count, const StoredType& type,
               std::vector<FlatRun>* runs) const {
    count = std::min(count, from.length);
    if (count > 0 && runs != nullptr) runs->push_back({from.extent, from.start, count});
    if (count > 0 && runs == nullptr)
      store_.padding[from.extent].push_back(
          {from.start * type.size(), (from.start + count) * type.size()});
    from.start += count;
    from.length -= count;
    return count;
  }

  // Empty if the buffers are too short.
  std::optional<std::vector<FlatRun>> TakeRuns(std::vector<FlatRun>& ranks,
                                               const Parameter& parameter,
                                               const StoredType& type) const {
    std::vector<FlatRun> runs;
    int64_t left = NumElements(parameter.shape), padding = parameter.padding;
    const int64_t share = is_stage_3_ ? CeilDiv(left, ranks_) : left;
    for (FlatRun& rank : ranks) {
      if (is_stage_3_ && rank.length < share) return std::nullopt;
      const int64_t taken = Take(rank, std::min(left, share), type, &runs);
      left -= taken;
      padding -= Take(rank, is_stage_3_ ? share - taken : padding, type, nullptr);
    }
    return left == 0 && std::ssize(ranks) == ranks_ ? std::optional(runs) : std::nullopt;
  }

  absl::Status AddTrained() {
    const PlainValue settings = first_.Plain(is_stage_3_ ? "optimizer_state_dict.param_groups"
                                                         : "base_optimizer_state.param_groups");
    std::vector<std::vector<std::string>> names(settings.items.size());
    for (size_t number = 0; number < groups_.size(); ++number) {
      // Stage 3 cuts a large group into several buffers, which are the optimiser's parameters.
      const auto group = std::ranges::find_if(settings.items, [&](const PlainValue& one) {
        const PlainValue* buffers = one.Find("params");
        return buffers != nullptr &&
               std::ranges::count(buffers->items, number, &PlainValue::bits) > 0;
      });
      const bool is_known = group != settings.items.end();
      for (const Parameter& parameter : groups_[number]) {
        DT_RETURN_IF_ERROR(
            WithContext(AddParameter(parameter, number), "tensor " + Quoted(parameter.name)));
        AddStep(parameter.name, number, is_known ? group->Find("step") : nullptr);
        if (is_known) names[group - settings.items.begin()].push_back(parameter.name);
      }
    }
    for (auto& [key, buffers] : buffers_) {
      for (std::vector<FlatRun>& ranks : buffers.left) {
        int64_t unused = 0;
        for (FlatRun& rank : ranks) unused += Take(rank, rank.length, *buffers.type, nullptr);
        // Stages 1 and 2 pad a group, for the ranks and for alignment.
        if (unused > (is_stage_3_ ? 0 : 16 * ranks_))
          return Damaged("ZeRO's buffers have ", unused,
                         " more elements than its parameters; the files are not of one save");
      }
    }
    AddParameterGroups(settings, names, contents_.items);
    return absl::OkStatus();
  }

  absl::Status AddParameter(const Parameter& parameter, size_t number) {
    for (auto& [key, buffers] : buffers_) {
      // An optimiser may keep nothing for a group.
      if (!key.empty() && (number >= buffers.left.size() || buffers.left[number].empty())) continue;
      const auto runs = number < buffers.left.size()
                            ? TakeRuns(buffers.left[number], parameter, *buffers.type)
                            : std::nullopt;
      if (!runs) {
        return Damaged(
            "ZeRO's buffers of ", key.empty() ? "weights" : Quoted(key),
            " end before it does; the files are not of one save, or a part was offloaded to NVMe");
      }
      if (key.empty()) {
        DT_RETURN_IF_ERROR(AddWeight(parameter, *buffers.type, *runs));
      } else {
        contents_.items.push_back(UnderOptimizer(FlatItem(parameter, *buffers.type, *runs, true),
                                                 {"state", parameter.name, key}));
      }
    }
    return absl::OkStatus();
  }

  // PyTorch's optimisers keep it in a tensor, and DeepSpeed's in an integer, of the state or the
  // group.
  void AddStep(const std::string& name, size_t number, const PlainValue* of_group) {
    const std::string key = absl::StrCat(state_table_, number, ".step");
    Item step{.type = &StoredType::Of(DType::kF32), .shape = {}};
    if (const FileEntry* entry = first_.Find(key); entry != nullptr && entry->item.is_tensor()) {
      step = WholeItem(*entry, store_, maps_);
      step.name.clear();
      step.path.clear();
    } else {
      const PlainValue count = entry != nullptr      ? first_.Plain(key)
                               : of_group != nullptr ? *of_group
                                                     : first_.Plain("base_optimizer_state_step");
      if (count.kind != PlainValue::Kind::kInteger) return;
      const auto value = static_cast<float>(count.bits);
      step.values = MakeMemoryValues({reinterpret_cast<const char*>(&value), sizeof(value)}, {});
    }
    contents_.items.push_back(UnderOptimizer(std::move(step), {"state", name, "step"}));
  }

  Item FlatItem(const Parameter& parameter, const StoredType& type,
                const std::vector<FlatRun>& runs, bool counts) const {
    return {.type = &type,
            .shape = parameter.shape,
            .values = MakeFlatValues(store_, parameter.shape, runs, counts),
            .chunks = std::max<int64_t>(std::ssize(runs), 1)};
  }

  absl::Status AddWeight(const Parameter& parameter, const StoredType& type,
                         const std::vector<FlatRun>& runs) {
    DT_RETURN_IF_ERROR(AddWidened(FlatItem(parameter, type, runs, true), parameter.name));
    for (auto [alias, end] = aliases_.equal_range(parameter.name); alias != end; ++alias)
      DT_RETURN_IF_ERROR(AddWidened(FlatItem(parameter, type, runs, false), alias->second));
    return absl::OkStatus();
  }

  absl::Status AddWidened(Item item, const std::string& name) {
    item.name = name;
    item.path.clear();
    const bool widens = item.is_tensor() && item.problem.ok() && IsFloating(item.type->dtype) &&
                        item.type->size() == 2;
    DT_ASSIGN_OR_RETURN(contents_.items.emplace_back(), widens ? Cast(item, DType::kF32) : item);
    return absl::OkStatus();
  }

  // Buffers, and in stage 1 frozen weights, are only there.
  absl::Status AddRestOfModule() {
    std::set<std::string> known;
    for (const Item& item : contents_.items) known.insert("module." + item.name);
    for (const auto& [name, entry] : model_.entries) {
      if (name.starts_with("module.") && !known.contains(name))
        DT_RETURN_IF_ERROR(AddWidened(WholeItem(entry, store_, maps_), name.substr(7)));
    }
    return absl::OkStatus();
  }

  absl::Status AddFrozen(const Paths& models) {
    DT_ASSIGN_OR_RETURN(const std::vector<Parameter> frozen,
                        ParametersIn(model_.Plain("frozen_param_shapes")));
    if (frozen.empty()) return absl::OkStatus();
    const size_t holders = is_stage_3_ ? ranks_ : 1;
    if (models.size() < holders)
      return Damaged(
          "the frozen weights are in each rank's model_states file, and some are missing");
    std::vector<Buffers> fragments(frozen.size());
    for (size_t rank = 0; rank < holders; ++rank) {
      DT_ASSIGN_OR_RETURN(const SavedFile file,
                          rank == 0 ? model_ : SavedFile::List(models[rank], store_));
      for (size_t at = 0; at < frozen.size(); ++at) {
        const FileEntry* entry = file.Find("frozen_param_fragments." + frozen[at].name);
        if (entry == nullptr)
          return Damaged(Quoted(models[rank]), " lacks the frozen ", Quoted(frozen[at].name));
        if (is_stage_3_) {
          DT_RETURN_IF_ERROR(AddBuffer(*entry, 0, rank, fragments[at]));
          continue;
        }
        DT_RETURN_IF_ERROR(AddWidened(WholeItem(*entry, store_, maps_), frozen[at].name));
        for (auto [alias, end] = aliases_.equal_range(frozen[at].name); alias != end; ++alias)
          DT_RETURN_IF_ERROR(AddWidened(WholeItem(*entry, store_, maps_), alias->second));
      }
    }
    for (size_t at = 0; is_stage_3_ && at < frozen.size(); ++at) {
      const auto runs = TakeRuns(fragments[at].left.front(), frozen[at], *fragments[at].type);
      if (!runs)
        return Damaged("the parts of the frozen ", Quoted(frozen[at].name), " are too short");
      DT_RETURN_IF_ERROR(AddWeight(frozen[at], *fragments[at].type, *runs));
    }
    return absl::OkStatus();
  }

  Contents& contents_;
  ExtentStore& store_;
  PartMaps maps_;
  int64_t ranks_ = 0;
  bool is_stage_3_ = false;
  // Rank 0's two files.
  SavedFile model_, first_;
  std::string state_table_ = "state.";
  // The parameters of each buffer.
  std::vector<std::vector<Parameter>> groups_;
  // The other names of tied weights.
  std::multimap<std::string, std::string> aliases_;
  // By the optimiser's key. That of the weights is empty.
  std::map<std::string, Buffers> buffers_;
};

absl::StatusOr<Paths> FindZero(const Folder& folder, bool /*has_layout*/) {
  return folder.Find({"*zero_pp_rank_+([0-9])_mp_rank_+([0-9])_optim_states.pt"});
}

absl::Status ReadZero(const FoundFiles& found, const SourceOptions& /*options*/,
                      Contents& contents) {
  const Folder folder(std::filesystem::path(found.paths.front()).parent_path());
  for (const std::string& path : found.paths) {
    if (path.ends_with("mp_rank_00_optim_states.pt")) continue;
    return Invalid(Quoted(path),
                   " is of a model that DeepSpeed has also cut by tensor or pipeline ranks, which "
                   "dtensor can't merge; use its ds_to_universal");
  }
  DT_ASSIGN_OR_RETURN(const Paths optimisers, SortRankFiles(found.paths));
  DT_RETURN_IF_ERROR(CheckNamesShowNoMore(optimisers, false));
  Paths models = folder.Find({"zero_pp_rank_+([0-9])_mp_rank_00_model_states.pt"});
  if (models.empty()) models = folder.Find({"mp_rank_00_model_states.pt"});
  if (models.empty())
    return Damaged("ZeRO's '*model_states.pt', which names the weights, is missing from ",
                   Quoted(folder.path()));
  DT_ASSIGN_OR_RETURN(models, SortRankFiles(models));
  contents.format = "zero";
  return ZeroReader(contents).Read(optimisers, models);
}

}  // namespace

const Format kZero = {FindZero, nullptr, ReadZero};

}  // namespace dtensor::checkpoint
