#include "dtensor/checkpoint/internal/formats/megatron_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/chunks.h"
#include "dtensor/checkpoint/internal/formats/format.h"

// Reads Megatron-Core's folder for each rank: mp_rank_TP, then _PP and _EP where those have ranks.
namespace dtensor::checkpoint {
namespace {

void TakeSettings(const Item& entry, Contents& contents) {
  PlainValue arguments =
      entry.read_plain ? entry.read_plain().value_or(PlainValue()) : PlainValue();
  // A torch_dist keeps them in a list of one dict.
  if (arguments.kind == PlainValue::Kind::kList && arguments.items.size() == 1) {
    const PlainValue* inner = arguments.items.front().Find("args");
    arguments = PlainValue(inner != nullptr ? *inner : PlainValue());
  }
  for (size_t at = 0;
       arguments.kind == PlainValue::Kind::kObject && at + 1 < arguments.items.size(); at += 2) {
    const PlainValue& value = arguments.items[at + 1];
    if (value.kind == PlainValue::Kind::kBool || value.kind == PlainValue::Kind::kInteger)
      contents.settings.emplace(arguments.items[at].text, value.bits);
    if (value.kind == PlainValue::Kind::kFloat && std::isfinite(std::bit_cast<double>(value.bits)))
      contents.settings.emplace(arguments.items[at].text, std::bit_cast<double>(value.bits));
  }
  // So that a step can tell a tied model from one whose settings are unknown.
  if (const auto untied = contents.settings.find("untie_embeddings_and_output_weights");
      untied != contents.settings.end())
    contents.settings.emplace("share_embeddings_and_output_weights", untied->second == 0);
}

struct RankFile {
  std::string path;
  // Those of its folder's name.
  std::vector<int> numbers;
  int index = 0;
  int tp = 0, pp = 0, ep = 0;
  // By the virtual stage, and the name within the model.
  std::map<std::pair<int, std::string>, FileEntry> tensors = {};
};

// One rank's part of a tensor.
struct RankPart {
  const RankFile* file;
  const FileEntry* entry;
  // Negative if it is whole.
  int dim;
  bool is_gated;
  bool is_of_expert;
};

// Where a name has the number of one of its rank's experts.
std::optional<Range> PlaceOfExpert(std::string_view name) {
  constexpr std::string_view kList = ".local_experts.";
  if (const size_t at = name.find(kList); at != std::string_view::npos) {
    const size_t begin = at + kList.size();
    return Range{static_cast<int64_t>(begin),
                 static_cast<int64_t>(std::min(name.find('.', begin), name.size()))};
  }
  // Grouped experts end in "weight0", "weight1" and so on.
  const auto begin = static_cast<int64_t>(name.find_last_not_of("0123456789") + 1);
  if (!absl::StrContains(name, ".experts.linear_fc") || begin == std::ssize(name))
    return std::nullopt;
  return Range{begin, std::ssize(name)};
}

int NumberIn(std::string_view name, Range place) {
  uint32_t number = 0;
  return absl::SimpleAtoi(name.substr(place.begin, place.size()), &number)
             ? static_cast<int>(std::min<uint32_t>(number, 1 << 20))
             : 0;
}

class MegatronReader {
 public:
  explicit MegatronReader(Contents& contents) : contents_(contents), store_(*contents.store) {}

  absl::Status Read(const Paths& paths) {
    for (const std::string& path : paths) DT_RETURN_IF_ERROR(List(path));
    DT_RETURN_IF_ERROR(PlaceRanks());
    Count();
    std::map<std::string, std::vector<RankPart>> parts;
    for (const RankFile& file : files_) {
      for (const auto& [key, entry] : file.tensors)
        parts["model." + WholeName(file, key.first, key.second)].push_back(
            PartOf(file, key, entry));
    }
    for (const auto& [name, own] : parts) DT_RETURN_IF_ERROR(Assemble(name, own));
    for (const std::string& name : left_out_)
      contents_.items.push_back({name, Item::Kind::kLeftOut});
    return absl::OkStatus();
  }

 private:
  absl::Status List(const std::string& path) {
    static const NamePattern kOfModel = *NamePattern::Parse("model.{name}"),
                             kOfStage = *NamePattern::Parse("model{#}.{name}");
    DT_ASSIGN_OR_RETURN(FileListing listing, ListFile(path, store_));
    const std::filesystem::path folder = std::filesystem::path(path).parent_path();
    RankFile& file = files_.emplace_back(RankFile{path, {}, store_.files().size() - 1});
    for (const std::string_view word : absl::StrSplit(folder.filename().string(), '_')) {
      if (int number = 0; absl::SimpleAtoi(word, &number)) file.numbers.push_back(number);
    }
    for (FileEntry& entry : listing.entries) {
      const std::string name = entry.item.name;
      if (name == "args") TakeSettings(entry.item, contents_);
      auto captures = kOfStage.Match(name);
      if (!captures) captures = kOfModel.Match(name);
      if (!captures) left_out_.insert(name.substr(0, name.find('.')));
      if (!captures || !entry.item.is_tensor() || absl::StrContains(name, "_extra_state")) continue;
      const std::string& stage = (*captures)[NamePattern::kNumberCapture];
      if (name.starts_with("model.language_model.") || absl::StrContains(name, ".experts.weight"))
        return Invalid(Quoted(path), " has ", Quoted(name),
                       ", of an older Megatron; give --from, with rules for its tensors");
      file.tensors.emplace(
          std::pair(NumberIn(stage, {0, std::ssize(stage)}), (*captures)["{name}"]),
          std::move(entry));
    }
    // Each rank's part of the optimiser is of no use without the ranks.
    for (const std::string& state : Folder(folder).Find({"distrib_optim.pt"})) {
      store_.files().Add(state);
      left_out_.insert("optimizer");
    }
    return absl::OkStatus();
  }

  int Setting(const char* name) const {
    const auto found = contents_.settings.find(name);
    return found != contents_.settings.end()
               ? static_cast<int>(std::clamp<double>(found->second, 0, kMaxRanks))
               : 0;
  }

  absl::Status PlaceRanks() {
    tp_ = Setting("tensor_model_parallel_size");
    if (tp_ == 0)
      contents_.warnings.emplace_back(
          "the files don't say among how many ranks the model was cut, so the last could be "
          "missing; look at the shapes with dtensor inspect");
    int stages = std::max(Setting("pipeline_model_parallel_size"), 1);
    int groups = std::max(Setting("expert_model_parallel_size"), 1);
    // Only the first of several stages has the embedding.
    const bool has_stages =
        stages > 1 || (groups == 1 && std::ranges::any_of(files_, [](const RankFile& file) {
                         return !file.tensors.contains({0, "embedding.word_embeddings.weight"});
                       }));
    std::set<std::pair<int, int>> tensor_ranks, expert_ranks;
    for (RankFile& file : files_) {
      if (file.numbers.size() != files_.front().numbers.size() || file.numbers.empty() ||
          std::ranges::max(file.numbers) >= kMaxRanks)
        return Damaged(Quoted(file.path), " and ", Quoted(files_.front().path),
                       " are not of one save");
      file.tp = file.numbers[0];
      if (file.numbers.size() > 1)
        (has_stages || file.numbers.size() > 2 ? file.pp : file.ep) = file.numbers[1];
      if (file.numbers.size() > 2) file.ep = file.numbers[2];
      tp_ = std::max(tp_, file.tp + 1);
      stages = std::max(stages, file.pp + 1);
      groups = std::max(groups, file.ep + 1);
      tensor_ranks.emplace(file.pp, file.tp);
      expert_ranks.emplace(file.pp, file.ep);
    }
    for (int stage = 0; stage < stages; ++stage) {
      for (int rank = 0; rank < std::max(tp_, groups); ++rank) {
        const bool lacks_tp = rank < tp_ && !tensor_ranks.contains({stage, rank});
        if (!lacks_tp && (rank >= groups || expert_ranks.contains({stage, rank}))) continue;
        return Damaged("the mp_rank folder of ", lacks_tp ? "tensor" : "expert", " rank ", rank,
                       " in stage ", stage, " is missing, beside ", Quoted(files_.front().path));
      }
    }
    return absl::OkStatus();
  }

  // Each stage numbers its layers from 0, and each rank its experts.
  void Count() {
    for (const RankFile& file : files_) {
      for (const auto& [key, entry] : file.tensors) {
        const auto layer =
            key.second.starts_with("decoder.layers.") ? FindLayer(key.second) : std::nullopt;
        int64_t& layers = first_layers_[{key.first, file.pp}];
        if (layer) layers = std::max(layers, layer->second + 1);
        if (const auto place = PlaceOfExpert(key.second))
          experts_ = std::max(experts_, NumberIn(key.second, *place) + 1);
      }
    }
    for (int64_t before = 0; auto& [stage, layers] : first_layers_)
      before += std::exchange(layers, before);
  }

  std::string WholeName(const RankFile& file, int virtual_stage, std::string name) const {
    if (const auto place = PlaceOfExpert(name))
      name.replace(place->begin, place->size(),
                   absl::StrCat(int64_t{file.ep} * experts_ + NumberIn(name, *place)));
    if (const auto layer = name.starts_with("decoder.layers.") ? FindLayer(name) : std::nullopt) {
      const size_t begin = layer->first.size();
      name.replace(begin, name.find('.', begin) - begin,
                   absl::StrCat(first_layers_.at({virtual_stage, file.pp}) + layer->second));
    }
    return name;
  }

  static RankPart PartOf(const RankFile& file, const std::pair<int, std::string>& key,
                         const FileEntry& entry) {
    const std::string& name = key.second;
    const Shape& shape = entry.item.shape;
    const auto has = [&](std::initializer_list<const char*> words) {
      return std::ranges::any_of(words,
                                 [&](const char* word) { return absl::StrContains(name, word); });
    };
    const auto inputs_of = [&](const std::string& next) {
      const auto found = file.tensors.find({key.first, next});
      return found != file.tensors.end() && found->second.item.shape.size() == 2
                 ? found->second.item.shape[1]
                 : 0;
    };
    RankPart part{&file, &entry, -1, false, PlaceOfExpert(name).has_value()};
    if (shape.empty() || has({"layer_norm_"})) return part;
    if (has({"linear_proj.weight", "linear_fc2.weight"}) && shape.size() == 2) part.dim = 1;
    if (has({"word_embeddings.", "output_layer.", "linear_qkv.", "linear_q_proj.", "_up_proj.",
             "linear_fc1.", "eh_proj."}))
      part.dim = 0;
    // With Transformer Engine, latent attention keeps these whole.
    if (has({"_down_proj.weight"}) &&
        shape[0] < inputs_of(absl::StrReplaceAll(name, {{"_down_proj", "_up_proj"}})))
      part.dim = 0;
    part.is_gated =
        has({"linear_fc1."}) && shape[0] == 2 * inputs_of(absl::StrReplaceAll(
                                                    name, {{"fc1.", "fc2."}, {"bias", "weight"}}));
    return part;
  }

  absl::Status Assemble(const std::string& name, const std::vector<RankPart>& parts) {
    const auto& [first_file, first, dim, is_gated, is_of_expert] = parts.front();
    const int of_experts = is_of_expert ? Setting("expert_tensor_parallel_size") : 0;
    const int ranks = dim < 0 ? 1 : of_experts > 0 ? of_experts : tp_;
    const Shape& local = first->item.shape;
    Item& item =
        contents_.items.emplace_back(Item{.name = name, .type = first->item.type, .shape = local});
    if (dim >= 0 && __builtin_mul_overflow(local[dim], ranks, &item.shape[dim]))
      return Damaged("tensor ", Quoted(name), " overflows");
    Chunks chunks;
    for (const RankPart& part : parts) {
      item.problem.Update(part.entry->item.problem);
      if (item.problem.ok() &&
          (part.entry->item.shape != local || part.entry->item.type != item.type)) {
        return Damaged("tensor ", Quoted(name), " is ", part.entry->item.Describe(), " in ",
                       Quoted(part.file->path), ", but ", first->item.Describe(), " in ",
                       Quoted(first_file->path));
      }
      // A rank has its rows of the gate, and then those of what it gates.
      for (int section = 0; section < (is_gated ? 2 : 1) && NumElements(local) > 0; ++section) {
        Box box = Box::Whole(local);
        Part stored = part.entry->part;
        if (is_gated) box.sizes[0] /= 2;
        if (dim >= 0) box.offsets[dim] = (section * ranks + part.file->tp % ranks) * box.sizes[dim];
        if (section > 0)
          stored.start +=
              stored.strides != nullptr ? box.sizes[0] * stored.strides->front() : box.volume();
        chunks.Add(std::move(box), std::move(stored), part.file->index);
      }
    }
    return std::move(chunks).Assemble(item, store_, maps_);
  }

  Contents& contents_;
  ExtentStore& store_;
  PartMaps maps_;
  std::vector<RankFile> files_;
  std::set<std::string> left_out_;
  int tp_ = 0;
  int experts_ = 0;
  // By the virtual stage, and then the stage.
  std::map<std::pair<int, int>, int64_t> first_layers_;
};

absl::StatusOr<Paths> FindMegatron(const Folder& folder, bool has_layout) {
  Paths paths;
  for (const std::filesystem::path inner : has_layout ? Paths() : folder.folders()) {
    if (!MatchesAny(inner.filename(), {"mp_rank_+([0-9])*(_+([0-9]))"})) continue;
    std::ranges::move(Folder(inner).Find({"model?(_optim)_rng.pt"}), std::back_inserter(paths));
  }
  // One rank's file is whole tensors, with nothing to leave out.
  return paths.size() > 1 ? paths : Paths();
}

absl::Status ReadMegatron(const FoundFiles& found, const SourceOptions& /*options*/,
                          Contents& contents) {
  contents.format = "megatron-ranks";
  return MegatronReader(contents).Read(found.paths);
}

}  // namespace

const Format kMegatronRanks = {FindMegatron, nullptr, ReadMegatron};

void ReadMegatronSettings(const std::string& folder, Contents& contents) {
  for (const char* name : {"args", "common_state/shard_0_1"}) {
    if (const Item* entry = FindItem(contents.items, name)) TakeSettings(*entry, contents);
  }
  if (contents.format != "dcp") return;
  for (const std::string& path : Folder(folder).Find({"common.pt"})) {
    ExtentStore scratch(FileSet::Mode::kRead);
    for (const FileEntry& entry : ListFile(path, scratch).value_or(FileListing()).entries) {
      if (entry.item.name == "args") TakeSettings(entry.item, contents);
    }
  }
}

}  // namespace dtensor::checkpoint
