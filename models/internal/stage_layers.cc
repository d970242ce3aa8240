#include "dtensor/models/internal/stage_layers.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"

namespace dtensor::models {

StageLayers::StageLayers(const LayoutChooser* chooser) : chooser_(chooser) {
  if (chooser == nullptr || chooser->preset() == nullptr) return;
  if (const auto axis = chooser->preset_mesh().FindAxis("pp"); axis.ok()) pp_ = *axis;
}

int64_t StageLayers::StageOf(int rank) const {
  return pp_ ? (*chooser_->preset_mesh().CoordinatesOf(rank))[*pp_] : 0;
}

absl::Status StageLayers::Renumber(int rank, const std::vector<Item*>& items) {
  if (!pp_) return absl::OkStatus();
  const LayoutPreset& preset = *chooser_->preset();
  const int64_t stage = StageOf(rank);
  const bool counts_from_0 = stage > 0 && std::ranges::any_of(items, [&](const Item* item) {
                               const auto layer = preset.LayerOf(item->name);
                               return layer && layer->number == 0;
                             });
  const int64_t first = counts_from_0 ? ends_[stage - 1] : 0;
  for (Item* item : items) {
    const std::optional<LayoutPreset::Layer> layer = preset.LayerOf(item->name);
    if (!layer) continue;
    if (counts_from_0 && absl::StrContains("." + item->name, ".model1.")) {
      return Invalid("it has interleaved virtual stages, whose layers can't be numbered");
    }
    ends_[stage] = std::max(ends_[stage], first + layer->number + 1);
    if (first == 0) continue;
    const std::string number = absl::StrCat(first + layer->number);
    item->Rename(std::string(item->name).replace(layer->begin, layer->end - layer->begin, number));
  }
  return absl::OkStatus();
}

}  // namespace dtensor::models
