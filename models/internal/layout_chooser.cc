#include "dtensor/models/internal/layout_chooser.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "dtensor/base/internal/s3/objects.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/models/internal/preset_layouts.h"
#include "dtensor/models/internal/reshaping.h"
#include "dtensor/models/internal/scales.h"
#include "dtensor/models/presets.h"
#include "dtensor/placement/internal/infer_layout.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor::models {
namespace {

// A layout that has a preset where its placements would be.
struct PresetUse {
  DeviceMesh mesh;
  std::string name;
};

bool NamesPreset(std::string_view text) {
  const bool is_word = std::ranges::all_of(
      text, [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; });
  return absl::EndsWithIgnoreCase(text, ".json") ||
         (is_word && text.size() > 1 && !ParsePlacements(text).ok());
}

absl::StatusOr<std::optional<PresetUse>> FindPresetUse(std::string_view text) {
  if (LooksLikeJson(text)) {
    const absl::StatusOr<JsonValue> json = JsonValue::Parse(text);
    if (!json.ok()) return std::nullopt;
    const std::string name = (*json)["placements"].AsString().value_or("");
    if (!NamesPreset(name)) return std::nullopt;
    DT_RETURN_IF_ERROR(json->CheckVersion(kLayoutVersion));
    DT_RETURN_IF_ERROR(json->CheckKeys({"$schema", "version", "mesh", "placements"}));
    DT_ASSIGN_OR_RETURN(DeviceMesh mesh, ReadMesh((*json)["mesh"]));
    return PresetUse{std::move(mesh), name};
  }
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) return std::nullopt;
  const std::string_view name = absl::StripAsciiWhitespace(text.substr(colon + 1));
  if (!NamesPreset(name)) return std::nullopt;
  DT_ASSIGN_OR_RETURN(DeviceMesh mesh, DeviceMesh::Parse(text.substr(0, colon)));
  return PresetUse{std::move(mesh), std::string(name)};
}

absl::StatusOr<LayoutPreset> LoadPreset(const std::string& name) {
  if (const Preset* known = FindPreset(name); known != nullptr && known->is_layout()) {
    return LayoutPreset::Parse(std::string(known->name), known->text);
  }
  if (!absl::EndsWithIgnoreCase(name, ".json")) {
    return Invalid(Quoted(name),
                   " is neither a placement nor a preset; use S(dim), R or P, or one of ",
                   ListPresets(true));
  }
  DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(name));
  return WithContext(LayoutPreset::Parse(Quoted(name), text), Quoted(name));
}

absl::StatusOr<BoundLayout> InferFromFiles(const Layout& layout, const LocalShapes& locals) {
  std::vector<Shape> shapes;
  for (const int rank : layout.ranks()) {
    const auto found = locals.find(rank);
    if (found == locals.end()) return Invalid("the file of rank ", rank, " lacks it");
    shapes.push_back(found->second);
  }
  DT_ASSIGN_OR_RETURN(BoundLayout bound, InferLayout(layout, shapes));
  DT_RETURN_IF_ERROR(CheckLocalShapes(bound, locals));
  return bound;
}

Layout ReplicatedLike(const Layout& layout) {
  return *Layout::Create(layout.mesh(), std::vector<Placement>(layout.mesh().ndim(), Replicate{}));
}

}  // namespace

// One run over a checkpoint's items.
class LayoutChooser::Choice {
 public:
  // `locals` is null if the items have their shapes.
  Choice(const LayoutChooser& chooser, const std::vector<Item>& items,
         const std::vector<LocalShapes>* locals, const ModelConfig* config,
         std::vector<std::string>& warnings)
      : chooser_(chooser),
        rules_(chooser.rules()),
        items_(items),
        locals_(locals),
        config_(config),
        warnings_(warnings),
        layouts_(items.size()) {}

  absl::StatusOr<ItemLayouts> Run(
      absl::FunctionRef<absl::Status(size_t, const absl::Status&)> on_failure) {
    if (rules_ == nullptr) {
      DT_ASSIGN_OR_RETURN(preset_, PresetLayouts::Create(*chooser_.preset_, *chooser_.mesh_,
                                                         config_, items_, warnings_));
    }
    for (const auto [index, leader] : LeadersFirst(items_)) {
      const absl::Status status = ChooseOne(index, leader);
      if (status.ok()) continue;
      DT_RETURN_IF_ERROR(
          on_failure(index, WithContext(status, "tensor " + Quoted(items_[index].name))));
    }
    if (rules_ != nullptr) WarnOfRules();
    if (rules_ == nullptr && locals_ == nullptr) WarnOfUnevenShares();
    return std::move(layouts_);
  }

 private:
  int NdimOf(size_t index) const {
    return std::ssize(locals_ != nullptr ? (*locals_)[index].begin()->second : items_[index].shape);
  }

  absl::Status ChooseOne(size_t index, std::optional<size_t> leader) {
    if (items_[index].name.ends_with(kRandomStreamName)) {
      DT_ASSIGN_OR_RETURN(const Layout everywhere, Layout::Replicated(chooser_.Ranks()));
      DT_ASSIGN_OR_RETURN(layouts_[index], Bind(index, everywhere));
      return absl::OkStatus();
    }
    if (leader && layouts_[*leader] && !HasOwnRule(items_[index], items_[*leader])) {
      const bool is_scales = WeightOf(items_[index], items_) != nullptr;
      absl::StatusOr<BoundLayout> following = Follow(index, *layouts_[*leader], is_scales);
      if (following.ok()) {
        layouts_[index] = *std::move(following);
        return absl::OkStatus();
      }
      if (is_scales) {
        return WithContext(following.status(), "the scales of " + Quoted(items_[*leader].name));
      }
    }
    DT_ASSIGN_OR_RETURN(layouts_[index], rules_ != nullptr ? ByRules(index) : ByPreset(index));
    return absl::OkStatus();
  }

  // A rule that would match the leader too, like "*", is not meant for the follower in particular.
  bool HasOwnRule(const Item& item, const Item& leader) const {
    const LayoutRules::Rule* rule = rules_ != nullptr ? rules_->FindRule(item.name) : nullptr;
    return rule != nullptr && !rule->Matches(leader.name);
  }

  absl::StatusOr<BoundLayout> Follow(size_t index, const BoundLayout& leader,
                                     bool is_scales) const {
    // Dims are matched from the first, which is wrong for column statistics that lack theirs.
    const std::string_view name = items_[index].name;
    const bool is_shifted = NdimOf(index) < std::ssize(leader.shape()) && IsColumnStatistic(name);
    const bool may_be_smaller = is_scales || (SoundsLikeOptimiserState(name) && !is_shifted);
    if (locals_ == nullptr) {
      const Shape& shape = items_[index].shape;
      if (shape == leader.shape()) return leader;
      if (NumElements(shape) == 1)
        return BoundLayout::Create(ReplicatedLike(leader.layout()), shape);
      const std::optional<Blocks> blocks = FindBlocks(leader.shape(), items_[index], config_);
      if (blocks && may_be_smaller) return KnownLayoutOfScales(leader, *blocks, shape);
      return Invalid("their shape, ", ShapeToString(shape), ", fits no blocks of its ",
                     ShapeToString(leader.shape()));
    }
    const LocalShapes& locals = (*locals_)[index];
    if (CheckLocalShapes(leader, locals).ok()) return leader;
    for (const Blocks& blocks : LikelyBlocks(leader.shape(), config_)) {
      const std::optional<Shape> shape = ShapeOfScales(leader.shape(), blocks, NdimOf(index));
      if (!shape || (!may_be_smaller && NumElements(*shape) != 1)) continue;
      absl::StatusOr<BoundLayout> layout = LayoutOfScales(leader, blocks, *shape);
      if (layout.ok() && CheckLocalShapes(*layout, locals).ok()) return layout;
    }
    return Invalid("their shapes in the files fit no blocks of its ", ShapeToString(leader.shape()),
                   "; give them a rule of their own");
  }

  absl::StatusOr<BoundLayout> KnownLayoutOfScales(const BoundLayout& weight, const Blocks& blocks,
                                                  const Shape& shape) const {
    const std::tuple key(weight.hash(), blocks, shape);
    if (const auto known = of_scales_.find(key);
        known != of_scales_.end() && known->second.first == weight)
      return known->second.second;
    DT_ASSIGN_OR_RETURN(BoundLayout layout, LayoutOfScales(weight, blocks, shape));
    of_scales_.emplace(key, std::pair(weight, layout));
    return layout;
  }

  absl::StatusOr<BoundLayout> Bind(size_t index, const Layout& layout) const {
    return locals_ != nullptr ? InferFromFiles(layout, (*locals_)[index])
                              : BoundLayout::Create(layout, items_[index].shape);
  }

  absl::StatusOr<BoundLayout> ByRules(size_t index) {
    const std::string& name = items_[index].name;
    DT_ASSIGN_OR_RETURN(const LayoutRules::Choice choice, rules_->Choose(name, NdimOf(index)));
    if (choice.replicated_for_lack_of_dim) lacking_a_dim_.push_back(name);
    return Bind(index, choice.layout);
  }

  int64_t RowBlockOf(size_t index) const {
    const Item* scales = FindItem(items_, absl::StrCat(items_[index].name, kScaleSuffixes[0]));
    if (scales == nullptr || NdimOf(index) != 2) return 1;
    if (locals_ != nullptr) return LikelyBlocks({1, 1}, config_).front().front();
    const std::optional<Blocks> blocks = FindBlocks(items_[index].shape, *scales, config_);
    return blocks && (*blocks)[0] < items_[index].shape[0] ? (*blocks)[0] : 1;
  }

  absl::StatusOr<BoundLayout> ByPreset(size_t index) const {
    const Item& item = items_[index];
    PresetLayouts::Tensor tensor{item.name, NdimOf(index), nullptr, RowBlockOf(index)};
    if (locals_ == nullptr) {
      tensor.shape = &item.shape;
      DT_RETURN_IF_ERROR(preset_->CheckShape(item.name, item.shape));
      DT_ASSIGN_OR_RETURN(const std::vector<Layout> layouts, preset_->LayoutsOf(tensor));
      return Bind(index, layouts.front());
    }
    tensor.held_by = (*locals_)[index].begin()->first;
    DT_ASSIGN_OR_RETURN(const std::vector<Layout> sketches, preset_->LayoutsOf(tensor));
    const auto complete = [&](size_t way) -> absl::StatusOr<BoundLayout> {
      DT_ASSIGN_OR_RETURN(const BoundLayout sketch, Bind(index, sketches[way]));
      DT_RETURN_IF_ERROR(preset_->CheckShape(item.name, sketch.shape()));
      tensor.shape = &sketch.shape();
      DT_ASSIGN_OR_RETURN(const std::vector<Layout> layouts, preset_->LayoutsOf(tensor));
      return Bind(index, layouts[std::min(way, layouts.size() - 1)]);
    };
    absl::Status first_failure;
    for (size_t way = 0; way < sketches.size(); ++way) {
      absl::StatusOr<BoundLayout> layout = complete(way);
      if (layout.ok()) return layout;
      first_failure.Update(layout.status());
    }
    return first_failure;
  }

  void WarnOfRules() {
    std::set<const LayoutRules::Rule*> used;
    for (const Item& item : items_) used.insert(rules_->FindRule(item.name));
    for (const LayoutRules::Rule& rule : rules_->rules()) {
      if (used.contains(&rule)) continue;
      warnings_.push_back(
          absl::StrCat(chooser_.option_, " has a rule that no tensor takes: ", Quoted(rule.match)));
    }
    if (lacking_a_dim_.empty()) return;
    warnings_.push_back(absl::StrCat(chooser_.option_, " shards a dim that is missing in ",
                                     Counted(std::ssize(lacking_a_dim_), "tensor"),
                                     ", replicated instead: ", ListNames(lacking_a_dim_, 1)));
  }

  void WarnOfUnevenShares() {
    std::map<uint64_t, std::pair<int64_t, int64_t>> least_and_most;
    std::vector<std::string> uneven;
    std::vector<std::string> empty;
    for (size_t index = 0; index < items_.size(); ++index) {
      if (!layouts_[index]) continue;
      const BoundLayout& layout = *layouts_[index];
      const auto [known, is_new] =
          least_and_most.try_emplace(layout.hash(), NumElements(layout.shape()), 0);
      auto& [least, most] = known->second;
      for (size_t i = 0; is_new && i < layout.layout().ranks().size(); ++i) {
        const int64_t share = NumElements(layout.LocalShape(layout.layout().ranks()[i]));
        least = std::min(least, share);
        most = std::max(most, share);
      }
      if (least < most) (least == 0 ? empty : uneven).push_back(items_[index].name);
    }
    for (const auto [names, words] : {std::pair{&uneven, " gives ranks uneven shares of "},
                                      {&empty, " gives some ranks an empty share of "}}) {
      if (!names->empty()) warnings_.push_back(chooser_.option_ + words + ListNames(*names, 2));
    }
  }

  const LayoutChooser& chooser_;
  const LayoutRules* const rules_;
  const std::vector<Item>& items_;
  const std::vector<LocalShapes>* const locals_;
  const ModelConfig* const config_;
  std::vector<std::string>& warnings_;
  std::optional<PresetLayouts> preset_;
  ItemLayouts layouts_;
  // Of a weight, and of its scales.
  mutable std::map<std::tuple<uint64_t, Blocks, Shape>, std::pair<BoundLayout, BoundLayout>>
      of_scales_;
  std::vector<std::string> lacking_a_dim_;
};

absl::StatusOr<LayoutChooser> LayoutChooser::Load(const std::string& text, std::string option) {
  LayoutChooser chooser;
  const auto load = [&]() -> absl::Status {
    // It may be a pipe, so it is read once.
    const bool is_file = s3::IsUrl(text) || access(text.c_str(), F_OK) == 0;
    DT_ASSIGN_OR_RETURN(const std::string contents, is_file ? ReadDocumentFile(text) : text);
    DT_ASSIGN_OR_RETURN(std::optional<PresetUse> use, FindPresetUse(contents));
    if (use) {
      chooser.mesh_ = std::move(use->mesh);
      DT_ASSIGN_OR_RETURN(chooser.preset_, LoadPreset(use->name));
    } else {
      DT_ASSIGN_OR_RETURN(chooser.rules_,
                          is_file ? WithContext(LayoutRules::Parse(contents), Quoted(text))
                                  : LayoutRules::Load(text));
    }
    return absl::OkStatus();
  };
  DT_RETURN_IF_ERROR(WithContext(load(), option));
  chooser.option_ = std::move(option);
  return chooser;
}

std::vector<int> LayoutChooser::Ranks() const {
  std::set<int> ranks;
  const auto add = [&](const DeviceMesh& mesh) {
    ranks.insert(mesh.ranks().begin(), mesh.ranks().end());
  };
  if (mesh_) {
    add(*mesh_);
  } else {
    for (const LayoutRules::Rule& rule : rules_->rules()) add(rule.layout.mesh());
    if (rules_->fallback()) add(rules_->fallback()->mesh());
  }
  return {ranks.begin(), ranks.end()};
}

absl::StatusOr<ItemLayouts> LayoutChooser::Choose(const std::vector<Item>& items,
                                                  const ModelConfig* config,
                                                  std::vector<std::string>& warnings) const {
  const auto stop = [](size_t /*index*/, const absl::Status& failure) { return failure; };
  return WithContext(Choice(*this, items, nullptr, config, warnings).Run(stop), option_);
}

absl::StatusOr<ItemLayouts> LayoutChooser::Infer(std::vector<Item>& items,
                                                 const std::vector<LocalShapes>& locals,
                                                 const ModelConfig* config,
                                                 std::vector<std::string>& warnings) const {
  const auto note = [&](size_t index, const absl::Status& failure) {
    items[index].problem = WithContext(failure, option_);
    return absl::OkStatus();
  };
  return WithContext(Choice(*this, items, &locals, config, warnings).Run(note), option_);
}

absl::Status CheckLocalShapes(const BoundLayout& layout, const LocalShapes& locals) {
  for (const auto& [rank, shape] : locals) {
    if (!layout.layout().mesh().Contains(rank) && NumElements(shape) > 0) {
      return Invalid("the file of rank ", rank, " has it, but the layout gives that rank none");
    }
  }
  for (const int rank : layout.layout().ranks()) {
    if (const auto found = locals.find(rank); found != locals.end()) {
      DT_RETURN_IF_ERROR(CheckLocalShape(layout, rank, found->second));
    } else if (NumElements(layout.LocalShape(rank)) > 0) {
      return Invalid("the file of rank ", rank, " lacks it");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckGivenLayout(const Item& item, const BoundLayout& given, PartMaps& maps) {
  bool agrees = false;
  if (item.layout) {
    DT_ASSIGN_OR_RETURN(const BoundLayout saved, BoundLayout::Create(*item.layout, item.shape));
    // Files are numbered from 0, whichever ranks the layout has.
    const int shift =
        std::ranges::min(given.layout().ranks()) - std::ranges::min(saved.layout().ranks());
    agrees = maps.ForLayout(saved)->HasSameTiles(*maps.ForLayout(given)) &&
             std::ranges::any_of(std::array{0, shift}, [&](int by) {
               return std::ranges::all_of(saved.layout().ranks(), [&](int rank) {
                 return saved.Pieces(rank) == given.Pieces(rank + by);
               });
             });
  } else {
    agrees = item.stored_as == nullptr || item.stored_as->HasSameTiles(*maps.ForLayout(given));
  }
  if (agrees) return absl::OkStatus();
  return Invalid("--from gives tensor ", Quoted(item.name), " the layout ",
                 given.layout().ToString(), ", but it was saved ",
                 item.layout ? "as " + item.layout->ToString()
                             : "otherwise, in " + Counted(item.chunks, "chunk"),
                 "; leave --from out, unless files are missing");
}

}  // namespace dtensor::models
