#include "dtensor/models/internal/preset_layouts.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/mesh/internal/axis_role.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/placement/internal/cut.h"

namespace dtensor::models {
namespace {

using Stage = LayoutPreset::Stage;

// The 3 of "mlp.experts.3.w".
std::optional<int64_t> ExpertOf(std::string_view name) {
  constexpr std::string_view kList = ".experts.";
  const size_t at = name.rfind(kList);
  if (at == std::string_view::npos) return std::nullopt;
  name.remove_prefix(at + kList.size());
  uint32_t number = 0;
  return absl::SimpleAtoi(name.substr(0, name.find('.')), &number) ? std::optional<int64_t>(number)
                                                                   : std::nullopt;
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
  const bool is_auto = preset.name == "auto";
  const LayoutPreset* closer = is_auto ? LayoutPreset::For(config) : nullptr;
  if (is_auto && closer == nullptr && (config == nullptr || config->model_types().empty())) {
    return Invalid(
        "the preset auto goes by the model_type of a config.json, and there is none; give one "
        "with --config, or name another preset");
  }
  PresetLayouts layouts(closer != nullptr ? *closer : preset, mesh, config, items);
  DT_RETURN_IF_ERROR(layouts.ChooseModelType());
  DT_RETURN_IF_ERROR(layouts.Survey(warnings));
  return layouts;
}

absl::Status PresetLayouts::ChooseModelType() {
  constexpr size_t kMostListed = 10;
  const std::vector<std::string>& known = preset_->model_types;
  if (config_ == nullptr || config_->model_type().empty()) return absl::OkStatus();
  // Only a preset with towers is for a model of several parts.
  model_type_ = preset_->towers.empty() ? config_->model_type() : config_->model_types().front();
  if (known.empty() || std::ranges::count(known, model_type_) > 0) return absl::OkStatus();
  return Invalid("the preset ", preset_->name, " doesn't know the model type ", Quoted(model_type_),
                 " of ", Quoted(config_->path()),
                 known.size() > kMostListed ? "" : ", only " + Escaped(absl::StrJoin(known, ", ")),
                 "; use another, or edit a copy from dtensor preset");
}

absl::Status PresetLayouts::Survey(std::vector<std::string>& warnings) {
  bool has_fused_heads = false, has_stacked_experts = false;
  for (const Item& item : *items_) {
    if (item.name.ends_with(".weight.absmax") && SizeOfAxis("tp") > 1) {
      return Invalid(Quoted(item.name),
                     " is of a 4-bit weight of bitsandbytes, which is stored flat and can't be cut "
                     "by tp; cut the model before it is quantised");
    }
    const std::optional<Found> found = item.is_tensor() ? Find(item.name) : std::nullopt;
    if (!found) continue;
    const auto& [rule, layer] = found->match;
    layers_ = std::max(layers_, layer.value_or(-1) + 1);
    if (layer) experts_ = std::max(experts_, ExpertOf(item.name).value_or(-1) + 1);
    has_head_ |= rule->stage == Stage::kHead;
    has_fused_heads |= std::ranges::any_of(rule->tp, TpCuts::FusesHeads);
    has_stacked_experts |= rule->ep;
  }
  const std::optional<ModelConfig> text =
      config_ != nullptr ? std::optional(config_->For("")) : std::nullopt;
  if (text) {
    // LongCat counts the two halves of a layer in its other key.
    layers_ = text->Find("num_layers").value_or(text->Find("layers").value_or(layers_));
    extra_layers_ = text->Find("num_nextn_predict_layers").value_or(0);
    if (experts_ > 0) experts_ = std::max(experts_, text->Find("experts").value_or(0));
  }
  const int64_t stages = SizeOfAxis("pp");
  if (stages > 1 && layers_ < stages)
    return Invalid(Counted(layers_, "layer"), " can't fill ", stages, " stages; use a smaller pp");
  if (layers_ % stages != 0)
    warnings.push_back(
        absl::StrCat("the ", stages, " stages have uneven shares of the ", layers_, " layers"));
  if (const int64_t ranks = SizeOfAxis("ep"); ranks > 1 && experts_ == 0 && !has_stacked_experts) {
    warnings.emplace_back("the model has no experts, so ep only replicates it");
  } else if (experts_ % ranks != 0) {
    warnings.push_back(absl::StrCat("the ", ranks, " ranks of ep have uneven shares of the ",
                                    experts_, " experts"));
  }
  cuts_ = TpCuts(SizeOfAxis("tp"), has_fused_heads);
  if (std::string idle = cuts_.WarningOfIdleRanks(text ? &*text : nullptr); !idle.empty())
    warnings.push_back(std::move(idle));
  return absl::OkStatus();
}

std::optional<PresetLayouts::Found> PresetLayouts::Find(std::string_view name) const {
  std::optional<Found> for_the_rest;
  const int most_dropped = SoundsLikeOptimiserState(name) ? 2 : 0;
  for (int dropped = 0; dropped <= most_dropped;
       ++dropped, name = name.substr(0, name.rfind('.'))) {
    WeightPart part = WeightPart::Of(name, *items_, config_, preset_->has_inputs_first);
    const std::optional<LayoutPreset::Match> match = preset_->Find(part.weight, model_type_);
    if (match && match->rule->match.size() == 2 && match->rule->match.front().text() == "*") {
      if (!for_the_rest) for_the_rest = {*match, std::move(part)};
    } else if (match) {
      return Found{*match, std::move(part)};
    }
  }
  return for_the_rest;
}

int64_t PresetLayouts::SizeOfAxis(std::string_view name) const {
  const auto found = std::ranges::find_if(
      mesh_->names(), [&](auto& one) { return absl::EqualsIgnoreCase(one, name); });
  return found != mesh_->names().end() ? mesh_->shape()[found - mesh_->names().begin()] : 1;
}

absl::Status PresetLayouts::CheckShape(std::string_view name, DimsView shape) const {
  const std::optional<Found> found = Find(name);
  if (!found || !found->part.axes.empty() ||
      (NumElements(shape) == 1 && SoundsLikeOptimiserState(name)))
    return absl::OkStatus();
  const LayoutPreset::Rule& rule = *found->match.rule;
  if (rule.ep && SizeOfAxis("ep") > 1 && config_ != nullptr && !shape.empty() &&
      config_->For(name).Find("experts").value_or(shape[0]) != shape[0]) {
    return Invalid("it has ", Counted(shape[0], "expert"), ", and the config ",
                   Quoted(config_->path()), " gives another number; use no ep");
  }
  std::optional<std::pair<int, int64_t>> other_vocabulary;
  return rule.CheckShape(shape, config_, other_vocabulary);
}

absl::StatusOr<std::vector<Layout>> PresetLayouts::LayoutsOf(const Tensor& tensor) const {
  const std::optional<Found> found = Find(tensor.name);
  const bool is_state = SoundsLikeOptimiserState(tensor.name);
  const bool is_scalar =
      tensor.ndim == 0 || (is_state && tensor.shape != nullptr && NumElements(*tensor.shape) == 1);
  if (found ? found->match.rule->is_for_vectors && tensor.ndim > 1 : !(is_scalar && is_state)) {
    return Invalid("the preset ", preset_->name,
                   " has no rule for it; drop it with --transform, or add one to a copy from "
                   "dtensor preset");
  }
  std::vector<std::vector<int64_t>> stages = {{}};
  std::vector<int64_t> expert_rank;
  std::vector<Placement> tp = {Replicate{}};
  Placement fsdp = Replicate{}, ep = Replicate{};
  if (found) {
    DT_ASSIGN_OR_RETURN(stages, StagesOf(found->match, tensor));
    // As a stack of them would be cut.
    if (const auto expert = ExpertOf(tensor.name);
        expert && found->match.layer && SizeOfAxis("ep") > 1)
      expert_rank = {*expert / ((experts_ + SizeOfAxis("ep") - 1) / SizeOfAxis("ep"))};
  }
  if (!is_scalar) {
    const LayoutPreset::Rule& rule = *found->match.rule;
    if (rule.fsdp)
      fsdp = tensor.row_block > 1 ? Shard{.dim = 0, .unit = {tensor.row_block}} : Shard{0};
    if (rule.ep) ep = Shard{0};
    if (!rule.tp.empty() && mesh_->FindAxis("tp").ok()) {
      DT_ASSIGN_OR_RETURN(tp, CutsOf(*found, tensor));
    }
  }
  std::vector<Layout> layouts;
  for (const std::vector<int64_t>& holders : stages) {
    for (const Placement& placement : tp) {
      const DeviceMesh& mesh = MeshOf({holders, expert_rank});
      auto& known = layouts_[&mesh];
      const Placements placements = {placement, fsdp, ep};
      auto same = std::ranges::find_if(known, [&](auto& one) { return one.first == placements; });
      if (same == known.end()) {
        DT_ASSIGN_OR_RETURN(Layout layout, Assemble(mesh, placement, fsdp, ep));
        same = known.emplace(same, placements, std::move(layout));
      }
      layouts.push_back(same->second);
    }
  }
  return layouts;
}

absl::StatusOr<std::vector<Placement>> PresetLayouts::CutsOf(const Found& found,
                                                             const Tensor& tensor) const {
  const std::optional<ModelConfig> config =
      config_ != nullptr ? std::optional(config_->For(tensor.name)) : std::nullopt;
  std::vector<Placement> placements;
  for (const LayoutPreset::TpCut& cut : found.match.rule->tp) {
    DT_ASSIGN_OR_RETURN(std::optional<Placement> placement,
                        cuts_.For(cut, found.part, tensor.shape, config ? &*config : nullptr));
    if (placement) placements.push_back(*std::move(placement));
  }
  if (!placements.empty()) return placements;
  return Invalid("its shape is ", ShapeToString(*tensor.shape),
                 ", and the config gives it a dim of ",
                 Quoted(found.match.rule->tp.front().length->text()));
}

absl::StatusOr<std::vector<std::vector<int64_t>>> PresetLayouts::StagesOf(
    const LayoutPreset::Match& match, const Tensor& tensor) const {
  using Ways = std::vector<std::vector<int64_t>>;
  const int64_t stages = SizeOfAxis("pp");
  const Stage stage = match.rule->stage;
  if (stages == 1) return Ways(1);
  const bool predicts_further = tensor.name.starts_with("mtp.") ||
                                (match.layer >= layers_ && *match.layer < layers_ + extra_layers_);
  if (stage == Stage::kLast || stage == Stage::kHead || predicts_further) return Ways{{stages - 1}};
  if (stage == Stage::kAll) return Ways(1);
  // The last stage computes the logits with it.
  if (stage == Stage::kEmbedding && !has_head_) return Ways{{0, stages - 1}, {0}};
  if (stage != Stage::kLayer) return Ways{{0}};
  if (tensor.held_by && *match.layer < layers_)
    return Ways{{(*mesh_->CoordinatesOf(*tensor.held_by))[*mesh_->FindAxis("pp")]}};
  const Shard by_layers{.split = SplitRule::kNonEmpty};
  const Cut cut(0, stages, by_layers);
  for (int64_t index = 0; index < stages; ++index) {
    if (*match.layer < cut.Apply(WholeDim(layers_), index).front().end) return Ways{{index}};
  }
  return Invalid("it is in layer ", *match.layer, ", but the config gives only ", layers_);
}

const DeviceMesh& PresetLayouts::MeshOf(const Holders& holders) const {
  if (holders == Holders()) return *mesh_;
  if (const auto known = meshes_.find(holders); known != meshes_.end()) return known->second;
  std::vector<DeviceMesh::Axis> axes;
  std::vector<int> ranks = mesh_->ranks();
  for (int axis = 0; axis < mesh_->ndim(); ++axis) {
    const std::optional<AxisRole> role = RoleOfAxis(mesh_->names()[axis]);
    const std::vector<int64_t>& kept = role == AxisRole::kPipeline ? holders.first : holders.second;
    const bool is_narrowed =
        (role == AxisRole::kPipeline || role == AxisRole::kExpert) && !kept.empty();
    axes.push_back({mesh_->names()[axis], is_narrowed ? std::ssize(kept) : mesh_->shape()[axis]});
    std::erase_if(ranks, [&](int rank) {
      return is_narrowed && std::ranges::count(kept, (*mesh_->CoordinatesOf(rank))[axis]) == 0;
    });
  }
  return meshes_.emplace(holders, *DeviceMesh::Create(axes, std::move(ranks))).first->second;
}

absl::StatusOr<Layout> PresetLayouts::Assemble(const DeviceMesh& mesh, const Placement& tp,
                                               const Placement& fsdp, const Placement& ep) {
  std::vector<Placement> placements;
  for (const std::string& axis : mesh.names()) {
    const std::optional<AxisRole> role = RoleOfAxis(axis);
    placements.push_back(role == AxisRole::kTensor         ? tp
                         : role == AxisRole::kFullySharded ? fsdp
                         : role == AxisRole::kExpert       ? ep
                                                           : Replicate{});
  }
  // fsdp cuts what the others leave of dim 0.
  std::vector<std::string> order = mesh.names();
  for (const auto& [placement, role] :
       {std::pair{&tp, AxisRole::kTensor}, {&ep, AxisRole::kExpert}}) {
    const auto* shard = std::get_if<Shard>(placement);
    if (shard != nullptr && shard->dim <= 0 && mesh.FindAxis("fsdp").ok())
      std::ranges::stable_partition(order, [&](auto& axis) { return RoleOfAxis(axis) == role; });
  }
  return Layout::Create(mesh, std::move(placements), order);
}

}  // namespace dtensor::models
