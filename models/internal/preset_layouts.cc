#include "dtensor/models/internal/preset_layouts.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/mesh/internal/axis_role.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/placement/internal/cut.h"

namespace dtensor::models {
namespace {

using Part = LayoutPreset::Part;
using Stage = LayoutPreset::Stage;

struct Heads {
  static absl::StatusOr<Heads> Of(const ModelConfig* config) {
    Heads heads{};
    DT_ASSIGN_OR_RETURN(heads.query, Size::Parse("heads")->Evaluate(config));
    DT_ASSIGN_OR_RETURN(heads.kv, Size::Parse("kv_heads")->Evaluate(config));
    DT_ASSIGN_OR_RETURN(heads.size, Size::Parse("head_dim")->Evaluate(config));
    DT_RETURN_IF_ERROR(
        Size::Parse("heads / kv_heads * 3 * kv_heads * head_dim")->Evaluate(config).status());
    return heads;
  }

  int64_t group() const { return query / kv; }
  // Whether several ranks would share each KV head, and whether they can share its queries equally.
  bool AreRepeatedOver(int64_t ranks) const { return ranks > kv && ranks % kv == 0; }
  bool AreEvenOver(int64_t ranks) const { return query % ranks == 0; }

  int64_t query;
  int64_t kv;
  int64_t size;
};

bool FusesHeads(const LayoutPreset::TpCut& cut) {
  return cut.parts.size() > 1 && cut.parts.front() != Part::kEqual;
}

}  // namespace

absl::StatusOr<PresetLayouts> PresetLayouts::Create(const LayoutPreset& preset,
                                                    const DeviceMesh& mesh,
                                                    const ModelConfig* config,
                                                    const std::vector<Item>& items,
                                                    std::vector<std::string>& warnings) {
  for (const std::string& axis : mesh.names()) {
    if (std::ranges::count(preset.axes, absl::AsciiStrToLower(axis)) > 0) continue;
    return Invalid("the preset ", preset.name, " doesn't know the axis ", Quoted(axis), "; use ",
                   absl::StrJoin(preset.axes, ", "));
  }
  const std::string type = config != nullptr ? config->model_type() : "";
  if (!type.empty() && !preset.model_types.empty() &&
      std::ranges::count(preset.model_types, type) == 0) {
    return Invalid("the preset ", preset.name, " doesn't know the model type ", Quoted(type),
                   " of ", Quoted(config->path()), ", only ",
                   Escaped(absl::StrJoin(preset.model_types, ", ")),
                   "; use another, or edit a copy from dtensor preset");
  }

  PresetLayouts layouts(preset, mesh, config);
  for (const Item& item : items) {
    const std::optional<LayoutPreset::Match> match = layouts.Find(item.name);
    if (!match || !item.is_tensor()) continue;
    layouts.layers_ = std::max(layouts.layers_, match->layer.value_or(-1) + 1);
    layouts.has_head_ |= match->rule->stage == Stage::kHead;
    layouts.has_fused_heads_ |= std::ranges::any_of(match->rule->tp, FusesHeads);
  }
  if (config != nullptr) layouts.layers_ = config->Find("layers").value_or(layouts.layers_);

  const int64_t stages = layouts.SizeOfAxis("pp");
  if (stages > 1 && layouts.layers_ < stages) {
    return Invalid(Counted(layouts.layers_, "layer"), " can't fill ", stages,
                   " stages; use a smaller pp");
  }
  if (layouts.layers_ % stages != 0) {
    warnings.push_back(absl::StrCat("the ", stages, " stages have uneven shares of the ",
                                    layouts.layers_, " layers"));
  }
  const int64_t ranks = layouts.SizeOfAxis("tp");
  if (const auto heads = Heads::Of(config); heads.ok() && layouts.has_fused_heads_ &&
                                            heads->AreRepeatedOver(ranks) &&
                                            !heads->AreEvenOver(ranks)) {
    warnings.push_back(absl::StrCat("fused weights can't share ", heads->query,
                                    " query heads among ", ranks, " ranks, so only ", heads->kv,
                                    " get any; unfuse them to repeat the KV heads"));
  }
  return layouts;
}

std::optional<LayoutPreset::Match> PresetLayouts::Find(std::string_view name) const {
  std::optional<LayoutPreset::Match> match = preset_->Find(name);
  const bool is_state = SoundsLikeOptimiserState(name);
  for (int dropped = 0; !match && is_state && dropped < 2; ++dropped) {
    name = name.substr(0, name.rfind('.'));
    match = preset_->Find(name);
  }
  return match;
}

int64_t PresetLayouts::SizeOfAxis(std::string_view name) const {
  const absl::StatusOr<int> axis = mesh_->FindAxis(name);
  return axis.ok() ? mesh_->shape()[*axis] : 1;
}

absl::Status PresetLayouts::CheckShape(std::string_view name, DimsView shape) const {
  const std::optional<LayoutPreset::Match> match = Find(name);
  if (!match || (NumElements(shape) == 1 && SoundsLikeOptimiserState(name)))
    return absl::OkStatus();
  std::optional<std::pair<int, int64_t>> other_vocabulary;
  return match->rule->CheckShape(shape, config_, other_vocabulary);
}

absl::StatusOr<std::vector<Layout>> PresetLayouts::LayoutsOf(const Tensor& tensor) const {
  const std::optional<LayoutPreset::Match> match = Find(tensor.name);
  const bool is_state = SoundsLikeOptimiserState(tensor.name);
  const bool is_scalar =
      tensor.ndim == 0 || (is_state && tensor.shape != nullptr && NumElements(*tensor.shape) == 1);
  if (!match && !(is_scalar && is_state)) {
    return Invalid("the preset ", preset_->name,
                   " has no rule for it; drop it with --transform, or add one to a copy from "
                   "dtensor preset");
  }
  std::vector<DeviceMesh> meshes = {*mesh_};
  std::vector<Placement> tp;
  Placement fsdp = Replicate{};
  if (match) {
    DT_ASSIGN_OR_RETURN(meshes, MeshesOf(*match, tensor.held_by));
  }
  if (!is_scalar && match->rule->fsdp) {
    fsdp = tensor.row_block > 1 ? Shard{.dim = 0, .unit = {tensor.row_block}} : Shard{0};
  }
  for (size_t i = 0; !is_scalar && mesh_->FindAxis("tp").ok() && i < match->rule->tp.size(); ++i) {
    DT_ASSIGN_OR_RETURN(tp.emplace_back(), CutFor(match->rule->tp[i], tensor));
  }
  if (tp.empty()) tp.emplace_back(Replicate{});

  std::vector<Layout> layouts;
  for (const DeviceMesh& mesh : meshes) {
    for (const Placement& placement : tp) {
      DT_ASSIGN_OR_RETURN(Layout layout, Assemble(mesh, placement, fsdp));
      layouts.push_back(std::move(layout));
    }
  }
  return layouts;
}

absl::StatusOr<Shard> PresetLayouts::CutFor(const LayoutPreset::TpCut& cut,
                                            const Tensor& tensor) const {
  if (!cut.parts.empty() && cut.parts.front() != Part::kEqual) return CutHeads(cut);
  Shard shard{cut.dim};
  if (cut.parts.size() > 1 && tensor.shape != nullptr) {
    DT_ASSIGN_OR_RETURN(const int dim, ResolveDim(cut.dim, *tensor.shape));
    shard.sections.assign(cut.parts.size(), (*tensor.shape)[dim] / std::ssize(cut.parts));
  }
  return shard;
}

absl::StatusOr<Shard> PresetLayouts::CutHeads(const LayoutPreset::TpCut& cut) const {
  DT_ASSIGN_OR_RETURN(const Heads heads, Heads::Of(config_));
  const int64_t ranks = SizeOfAxis("tp");
  // Sizes can't be given for each section, so fused weights can only share a group equally.
  const bool repeats =
      heads.AreRepeatedOver(ranks) && (heads.AreEvenOver(ranks) || !has_fused_heads_);
  Shard shard{cut.dim};
  if (repeats && !heads.AreEvenOver(ranks) && cut.parts.front() == Part::kQuery) {
    // 9 query heads and 3 KV heads over 6 ranks: 2,1,2,1,2,1.
    const int64_t sharers = ranks / heads.kv;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      shard.sizes.push_back(EvenPart(heads.group(), sharers, rank % sharers).size() * heads.size);
    }
    return shard;
  }
  for (const Part part : cut.parts) {
    const bool is_query = part == Part::kQuery;
    shard.unit.push_back(is_query && !repeats ? heads.group() * heads.size : heads.size);
    if (repeats && (!is_query || cut.parts.size() > 1)) shard.repeat.push_back(!is_query);
    // Only the section tells 2 heads on 4 ranks from 4, when the shape is worked out from files.
    if (cut.parts.size() > 1 || !shard.repeat.empty()) {
      shard.sections.push_back((is_query ? heads.query : heads.kv) * heads.size);
    }
  }
  return shard;
}

absl::StatusOr<std::vector<DeviceMesh>> PresetLayouts::MeshesOf(const LayoutPreset::Match& match,
                                                                std::optional<int> held_by) const {
  const int64_t stages = SizeOfAxis("pp");
  const Stage stage = match.rule->stage;
  if (stages == 1 || stage == Stage::kAll) return std::vector{*mesh_};
  if (stage == Stage::kLast || stage == Stage::kHead) return std::vector{StageMesh({stages - 1})};
  if (stage == Stage::kEmbedding && !has_head_) {
    // The last stage computes the logits with it.
    return std::vector{StageMesh({0, stages - 1}), StageMesh({0})};
  }
  if (stage != Stage::kLayer) return std::vector{StageMesh({0})};
  if (held_by && *match.layer < layers_)
    return std::vector{StageMesh({(*mesh_->CoordinatesOf(*held_by))[*mesh_->FindAxis("pp")]})};
  const Shard by_layers{.split = SplitRule::kNonEmpty};
  const Cut cut(0, stages, by_layers);
  for (int64_t index = 0; index < stages; ++index) {
    if (*match.layer < cut.Apply(WholeDim(layers_), index).front().end) {
      return std::vector{StageMesh({index})};
    }
  }
  return Invalid("it is in layer ", *match.layer, ", but the config gives only ", layers_);
}

DeviceMesh PresetLayouts::StageMesh(const std::vector<int64_t>& stages) const {
  if (const auto known = stage_meshes_.find(stages); known != stage_meshes_.end()) {
    return known->second;
  }
  const int pp = *mesh_->FindAxis("pp");
  std::vector<DeviceMesh::Axis> axes;
  axes.reserve(mesh_->ndim());
  for (int axis = 0; axis < mesh_->ndim(); ++axis) {
    axes.push_back({mesh_->names()[axis], axis == pp ? std::ssize(stages) : mesh_->shape()[axis]});
  }
  std::vector<int> ranks = mesh_->ranks();
  std::erase_if(ranks, [&](int rank) {
    return std::ranges::count(stages, (*mesh_->CoordinatesOf(rank))[pp]) == 0;
  });
  return stage_meshes_.emplace(stages, *DeviceMesh::Create(axes, std::move(ranks))).first->second;
}

absl::StatusOr<Layout> PresetLayouts::Assemble(const DeviceMesh& mesh, const Placement& tp,
                                               const Placement& fsdp) const {
  std::vector<Placement> placements;
  for (const std::string& axis : mesh.names()) {
    placements.push_back(RoleOfAxis(axis) == AxisRole::kTensor         ? tp
                         : RoleOfAxis(axis) == AxisRole::kFullySharded ? fsdp
                                                                       : Replicate{});
  }
  std::vector<std::string> order = mesh.names();
  const auto* tp_shard = std::get_if<Shard>(&tp);
  if (tp_shard != nullptr && tp_shard->dim <= 0 && mesh.FindAxis("fsdp").ok()) {
    std::ranges::stable_partition(
        order, [](const std::string& axis) { return RoleOfAxis(axis) == AxisRole::kTensor; });
  }
  return Layout::Create(mesh, std::move(placements), order);
}

}  // namespace dtensor::models
