#include "dtensor/models/internal/shape_check.h"

#include <algorithm>
#include <unordered_map>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/leaders.h"

namespace dtensor::models {
namespace {

// Quantisers pack integers into shapes of their own.
bool HasTheModelsShape(const Item& item) {
  return item.is_tensor() && item.problem.ok() && IsFloating(item.type->dtype) &&
         !SoundsLikeOptimiserState(item.name) && !IsOfATower(item.name);
}

absl::Status CheckAgainstPreset(const LayoutPreset& preset, Model& model, bool& has_checked,
                                absl::Status& shortfall) {
  const ModelConfig* config = model.usable_config();
  const bool is_quantised = config->json().Find("quantization_config").has_value();
  std::vector<std::string> unchecked;
  std::vector<std::string> padded;
  for (const Item& item : model.items) {
    const auto match = HasTheModelsShape(item) ? preset.Find(item.name) : std::nullopt;
    if (!match && item.chunks > 1 && !SoundsLikeOptimiserState(item.name))
      unchecked.push_back(item.name);
    // bitsandbytes may keep its packed bytes as a column of floats.
    if (!match || (is_quantised && item.shape.size() == 2 && item.shape[1] == 1)) continue;
    has_checked = true;
    std::optional<std::pair<int, int64_t>> vocabulary;
    absl::Status status = match->rule->CheckShape(item.shape, config, vocabulary);
    const bool is_inferred = model.shapes_are_inferred;
    if (status.ok() && vocabulary) {
      // Padding is usual. Too few rows mean a missing shard, and twice as many that replicas were
      // joined.
      const auto [dim, size] = *vocabulary;
      if (item.resized ||
          (item.shape[dim] > size && !(is_inferred && item.shape[dim] == size * item.chunks))) {
        if (!item.resized) padded.push_back(item.name);
        continue;
      }
      status = Invalid("its shape is ", ShapeToString(item.shape), ", but the config ",
                       Quoted(config->path()), " gives a vocabulary of ", size);
    }
    status = WithContext(status, "tensor " + Quoted(item.name));
    if (!status.ok() && (is_inferred || (model.config_is_given && !vocabulary))) {
      return Invalid(status.message(),
                     "; a file may be missing, or the layout or the config wrong (--config none "
                     "skips this check)");
    }
    shortfall.Update(status);
  }
  if (!padded.empty()) {
    model.warnings.push_back(absl::StrCat(Quoted(config->path()),
                                          " gives another vocabulary size for ", ListNames(padded),
                                          "; a trim step removes padding"));
  }
  if (has_checked && model.shapes_are_inferred && !unchecked.empty()) {
    model.warnings.push_back("the config gives no shape for these, so theirs are unchecked: " +
                             ListNames(unchecked) + "; look at them with dtensor inspect");
  }
  return absl::OkStatus();
}

// Tensors with the same key have one hidden size. Where names that the preset doesn't know hint at
// another architecture, that is assumed only within a layer.
std::string_view ModelKeyOf(std::string_view name, const LayoutPreset& preset, bool knows_all) {
  const std::optional<LayoutPreset::Layer> layer = preset.LayerOf(name);
  if (!knows_all) return layer ? name.substr(0, layer->end) : name;
  std::string_view key = name.substr(0, layer ? layer->end : name.rfind('.'));
  for (int word = 0; word < (layer ? 2 : 1); ++word) {
    const size_t dot = key.rfind('.');
    key = key.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  while (absl::ConsumeSuffix(&key, "model") || absl::ConsumeSuffix(&key, "transformer") ||
         absl::ConsumeSuffix(&key, ".")) {
  }
  return key;
}

using KnownTensors = std::vector<std::pair<const Item*, LayoutPreset::Match>>;

// With `transposed`, the layers' matrices are taken the other way round, as nanoGPT has GPT-2's.
absl::Status CheckHiddenSizes(const LayoutPreset& preset, const KnownTensors& known, bool knows_all,
                              bool transposed) {
  std::unordered_map<std::string_view, std::pair<const Item*, int64_t>> first_of_model;
  for (const auto& [tensor, match] : known) {
    const Item& item = *tensor;
    if (!match.rule->shape || match.rule->shape->size() != item.shape.size()) continue;
    for (size_t dim = 0; dim < item.shape.size(); ++dim) {
      if ((*match.rule->shape)[dim].text() != "hidden") continue;
      const int64_t size =
          item.shape[transposed && match.layer ? item.shape.size() - 1 - dim : dim];
      const auto [first, its_size] =
          first_of_model.try_emplace(ModelKeyOf(item.name, preset, knows_all), &item, size)
              .first->second;
      if (its_size == size) continue;
      return Invalid("tensor ", Quoted(item.name), " of ", ShapeToString(item.shape),
                     " has a hidden size of ", size, ", but ", Quoted(first->name), " of ",
                     ShapeToString(first->shape), " has ", its_size,
                     "; files are missing, or the layout is wrong");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckWithoutConfig(const Model& model) {
  for (const LayoutPreset& preset : LayoutPreset::OfModels()) {
    bool knows_all = true;
    bool is_another = false;
    KnownTensors known;
    for (const Item& item : model.items) {
      if (!HasTheModelsShape(item) || item.shape.empty()) continue;
      if (const std::optional<LayoutPreset::Match> match = preset.Find(item.name)) {
        known.emplace_back(&item, *match);
        continue;
      }
      knows_all = false;
      // Whole tensors of another architecture may use some of these names in other ways.
      is_another = !model.shapes_are_inferred && preset.LayerOf(item.name);
      if (is_another) break;
    }
    if (is_another) continue;
    const absl::Status status = CheckHiddenSizes(preset, known, knows_all, false);
    if (!status.ok() && !CheckHiddenSizes(preset, known, knows_all, true).ok()) return status;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckShapes(Model& model, absl::Status& shortfall) {
  const ModelConfig* config = model.usable_config();
  bool has_checked = false;
  if (const LayoutPreset* preset = LayoutPreset::For(config)) {
    DT_RETURN_IF_ERROR(CheckAgainstPreset(*preset, model, has_checked, shortfall));
  }
  if (!has_checked && !model.ignores_config && !model.is_own &&
      (config == nullptr || model.shapes_are_inferred)) {
    shortfall.Update(CheckWithoutConfig(model));
  }
  if (!has_checked && model.shapes_are_inferred && shortfall.ok() &&
      std::ranges::any_of(model.items, [](const Item& item) { return item.chunks > 1; })) {
    model.warnings.push_back(absl::StrCat(
        "the merged shapes are unchecked: ",
        config == nullptr ? "give a config.json or params.json with --config to check them"
                          : "no preset knows the model of " + Quoted(config->path()) +
                                "; look at them with dtensor inspect"));
  }
  return absl::OkStatus();
}

}  // namespace dtensor::models
