#include "dtensor/checkpoint/models/shape_check.h"

#include <algorithm>
#include <set>

#include "dtensor/checkpoint/models/layout_preset.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {

absl::Status CheckShapesAgainstConfig(Contents& contents) {
  constexpr std::string_view kAdvice =
      "; a file may be missing, or the layout or the config wrong (--config none skips this check)";
  const ModelConfig* config = contents.model();
  const auto preset = config != nullptr ? LayoutPreset::For(*config) : std::nullopt;
  const auto is_merged = [&](const Item& item) {
    return item.is_tensor() && (item.chunks > 1 || contents.shapes_are_inferred);
  };
  bool has_checked = false;
  std::vector<std::string> unchecked;
  std::set<int64_t> layers;
  std::vector<std::string> other_shapes;
  std::vector<std::string> other_vocabularies;
  for (const Item& item : contents.items) {
    const auto match = preset && item.is_tensor() ? preset->Find(item.name) : std::nullopt;
    if (!match && item.chunks > 1) unchecked.push_back(item.name);
    if (match && match->layer) layers.insert(*match->layer);
    if (!match || !item.problem.ok()) continue;
    has_checked = true;
    std::optional<std::pair<int, int64_t>> vocabulary;
    absl::Status status = match->rule->CheckShape(item.shape, config, vocabulary);
    if (status.ok() && vocabulary) {
      // Padding is usual. Too few rows mean a missing shard, and twice as many that replicas were
      // joined.
      const auto [dim, size] = *vocabulary;
      if (!contents.shapes_are_inferred ||
          (item.shape[dim] > size && item.shape[dim] != size * item.chunks)) {
        other_vocabularies.push_back(item.name);
        continue;
      }
      status = Invalid("its shape is ", ShapeToString(item.shape), ", but the config ",
                       Quoted(config->path()), " gives a vocabulary of ", size);
    }
    if (status.ok()) continue;
    if (is_merged(item) || contents.config_is_given) {
      return Invalid("tensor ", Quoted(item.name), ": ", status.message(), kAdvice);
    }
    other_shapes.push_back(item.name);
  }

  for (const auto [names, what] : {std::pair{&other_shapes, " gives another shape for "},
                                   {&other_vocabularies, " gives another vocabulary size for "}}) {
    if (!names->empty())
      contents.warnings.push_back(Quoted(config->path()) + what + ListNames(*names));
  }
  if (!layers.empty() && std::ssize(layers) < config->Find("layers").value_or(0)) {
    std::string shortfall = absl::StrCat(Quoted(config->path()), " gives ", *config->Find("layers"),
                                         " layers, but there are tensors for only ", layers.size());
    if (contents.shapes_are_inferred) return Invalid(shortfall, kAdvice);
    contents.warnings.push_back(std::move(shortfall));
  }
  if (has_checked && contents.shapes_are_inferred && !unchecked.empty()) {
    contents.warnings.push_back("the config gives no shape for these, so theirs are unchecked: " +
                                ListNames(unchecked));
  }
  if (!has_checked && std::ranges::any_of(contents.items, is_merged)) {
    contents.warnings.push_back(absl::StrCat(
        "the merged shapes are unchecked: ",
        config == nullptr ? "give a config.json or params.json with --config to check them"
                          : "no preset knows the model of " + Quoted(config->path())));
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
