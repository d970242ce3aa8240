#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/weight_parts.h"
#include "dtensor/placement/placement.h"

namespace dtensor::models {

// Turns a preset's cuts into placements on a tp axis of so many ranks.
class TpCuts {
 public:
  // One of a model's weights is fused from query and KV heads if `has_fused_heads`.
  TpCuts(int64_t ranks, bool has_fused_heads) : ranks_(ranks), has_fused_heads_(has_fused_heads) {}

  static bool FusesHeads(const LayoutPreset::TpCut& cut);
  // Empty unless fusing keeps some ranks from getting heads.
  std::string WarningOfIdleRanks(const ModelConfig* config) const;

  // Empty if the cut is for a dim of another length. `config` is as it applies to the tensor, or
  // null. `shape` is null while it is being worked out: equal parts are then left out.
  absl::StatusOr<std::optional<Placement>> For(const LayoutPreset::TpCut& cut,
                                               const WeightPart& part, const Shape* shape,
                                               const ModelConfig* config) const;

 private:
  absl::StatusOr<Shard> CutHeads(const LayoutPreset::TpCut& cut, std::optional<int64_t> length,
                                 const ModelConfig* config) const;
  absl::StatusOr<Placement> InGroups(Shard shard, std::optional<int64_t> length,
                                     const WeightPart::Axis& axis) const;

  int64_t ranks_;
  bool has_fused_heads_;
};

}  // namespace dtensor::models
