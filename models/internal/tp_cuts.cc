#include "dtensor/models/internal/tp_cuts.h"

#include <algorithm>
#include <numeric>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/scales.h"

namespace dtensor::models {
namespace {

using Part = LayoutPreset::Part;

absl::StatusOr<int64_t> SizeNamed(const char* name, const ModelConfig* config) {
  const std::optional<int64_t> size = config != nullptr ? config->Find(name) : std::nullopt;
  return size ? *size : Size::Parse(name)->Evaluate(config);
}

struct Heads {
  static absl::StatusOr<Heads> Of(const ModelConfig* config) {
    Heads heads{};
    DT_ASSIGN_OR_RETURN(heads.query, SizeNamed("heads", config));
    // Latent attention has a key and a value for each query.
    DT_ASSIGN_OR_RETURN(heads.kv,
                        SizeNamed(config->Find("kv_lora_rank") ? "heads" : "kv_heads", config));
    if (heads.query % heads.kv == 0) return heads;
    return Size::Parse("heads / kv_heads")->Evaluate(config).status();
  }

  int64_t group() const { return query / kv; }
  // Whether several ranks would share each KV head, and whether they can share its queries equally.
  bool AreRepeatedOver(int64_t ranks) const { return ranks > kv && ranks % kv == 0; }
  bool AreEvenOver(int64_t ranks) const { return query % ranks == 0; }

  int64_t query;
  int64_t kv;
};

}  // namespace

bool TpCuts::FusesHeads(const LayoutPreset::TpCut& cut) {
  return cut.parts.size() > 1 && cut.parts.front() != Part::kEqual;
}

std::string TpCuts::WarningOfIdleRanks(const ModelConfig* config) const {
  const auto heads = Heads::Of(config);
  if (!heads.ok() || !has_fused_heads_ || !heads->AreRepeatedOver(ranks_) ||
      heads->AreEvenOver(ranks_))
    return "";
  return absl::StrCat("fused weights can't share ", heads->query, " query heads among ", ranks_,
                      " ranks, so only ", heads->kv,
                      " get any; unfuse them to repeat the KV heads");
}

absl::StatusOr<std::optional<Placement>> TpCuts::For(const LayoutPreset::TpCut& cut,
                                                     const WeightPart& part, const Shape* shape,
                                                     const ModelConfig* config) const {
  WeightPart::Axis axis{cut.dim};
  if (!part.axes.empty()) {
    DT_ASSIGN_OR_RETURN(const int dim, ResolveDim(cut.dim, Shape(part.axes.size())));
    axis = part.axes[dim];
    if (axis.dim < 0) return Replicate{};
  }
  std::optional<int64_t> length;
  if (shape != nullptr) {
    DT_ASSIGN_OR_RETURN(const int dim, ResolveDim(axis.dim, *shape));
    length = (*shape)[dim] * axis.group;
  }
  if (length && cut.length) {
    DT_ASSIGN_OR_RETURN(const int64_t wanted, cut.length->Evaluate(config));
    if (*length != wanted) return std::nullopt;
  }
  Shard shard;
  if (!cut.parts.empty() && cut.parts.front() != Part::kEqual) {
    DT_ASSIGN_OR_RETURN(shard, CutHeads(cut, length, config));
  } else if (cut.parts.size() > 1 && length) {
    shard.sections.assign(cut.parts.size(), *length / std::ssize(cut.parts));
  }
  if (cut.unit != 1) shard.unit = {cut.unit};
  return InGroups(std::move(shard), length, axis);
}

absl::StatusOr<Placement> TpCuts::InGroups(Shard shard, std::optional<int64_t> length,
                                           const WeightPart::Axis& axis) const {
  if (!axis.obstacle.empty() && ranks_ > 1)
    return Invalid("it can't be cut along dim ", axis.dim, ": ", axis.obstacle, "; use no tp");
  if (axis.group > 1 && !length && !shard.sections.empty())
    length = std::reduce(shard.sections.begin(), shard.sections.end());
  if (axis.group > 1 && !length) shard = {};
  if (axis.group > 1 && length) {
    DT_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::Parse(absl::StrCat("tp=", ranks_)));
    DT_ASSIGN_OR_RETURN(const Layout line, Layout::Create(mesh, {shard}));
    DT_ASSIGN_OR_RETURN(const BoundLayout values, BoundLayout::Create(line, {*length}));
    const auto groups = LayoutOfScales(values, {axis.group}, {*length / axis.group});
    if (!groups.ok()) {
      return Invalid("a cut of its ", *length, " values among ", ranks_,
                     " ranks would part a group of ", axis.group, "; use another tp");
    }
    const auto* cut =
        std::get_if<Shard>(&std::get<MeshSpec>(groups->layout().spec()).placements[0]);
    if (cut == nullptr) return Replicate{};
    shard = *cut;
  }
  shard.dim = axis.dim;
  return shard;
}

absl::StatusOr<Shard> TpCuts::CutHeads(const LayoutPreset::TpCut& cut,
                                       std::optional<int64_t> length,
                                       const ModelConfig* config) const {
  constexpr int64_t kLongest = int64_t{1} << 28;
  DT_ASSIGN_OR_RETURN(const Heads heads, Heads::Of(config));
  // Sizes can't be given for each section, so fused weights can only share a group equally.
  const bool repeats =
      heads.AreRepeatedOver(ranks_) && (heads.AreEvenOver(ranks_) || !has_fused_heads_);
  Shard shard;
  int64_t size = 0, total = 0;
  for (const Part part : cut.parts) {
    const bool is_query = part == Part::kQuery;
    DT_ASSIGN_OR_RETURN(size, cut.head_dim
                                  ? cut.head_dim->Evaluate(config)
                                  : SizeNamed(is_query ? "query_head_dim" : "head_dim", config));
    if (std::max(size, heads.query) > kLongest) return Invalid("the size of its heads overflows");
    const int64_t section = (is_query ? heads.query : heads.kv) * size;
    total += section;
    shard.unit.push_back(is_query && !repeats ? heads.group() * size : size);
    if (repeats && (!is_query || cut.parts.size() > 1)) shard.repeat.push_back(!is_query);
    // Only the section tells 2 heads on 4 ranks from 4, when the shape is worked out from files.
    if (cut.parts.size() > 1 || !shard.repeat.empty()) shard.sections.push_back(section);
  }
  if (length.value_or(total) != total) {
    return Invalid("its heads have a length of ", *length, ", but the config ",
                   Quoted(config->path()), " gives them ", total);
  }
  if (repeats && !heads.AreEvenOver(ranks_) && cut.parts.front() == Part::kQuery) {
    // 9 query heads and 3 KV heads over 6 ranks: 2,1,2,1,2,1.
    const int64_t sharers = ranks_ / heads.kv;
    shard = {};
    for (int64_t rank = 0; rank < ranks_; ++rank)
      shard.sizes.push_back(EvenPart(heads.group(), sharers, rank % sharers).size() * size);
  }
  return shard;
}

}  // namespace dtensor::models
