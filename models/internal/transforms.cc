#include "dtensor/models/internal/transforms.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/hugging_face_config.h"
#include "dtensor/models/internal/lora.h"
#include "dtensor/models/internal/megatron.h"
#include "dtensor/models/internal/step_run.h"

namespace dtensor::models {
namespace {

using Op = TransformStep::Op;

absl::Status CheckNames(const TransformStep& step, const Model& model) {
  std::vector<std::string> strays;
  for (const Item& item : model.items) {
    const auto matches = [&](const NamePattern& one) { return one.Matches(item.name); };
    if (item.is_tensor() && std::ranges::none_of(step.except, matches) &&
        std::ranges::any_of(step.from, matches) == (step.op == Op::kRefuse))
      strays.push_back(item.name);
  }
  if (strays.empty()) return absl::OkStatus();
  if (!step.word.empty())
    return Invalid("it refuses ", ListNames(strays), ": ", Escaped(step.word));
  return Invalid("it doesn't know ", ListNames(strays),
                 "; rename or drop those in a transform before it, or edit a copy of the preset");
}

// A step that was written for state to follow its parameter finds that done.
bool IsDoneAlready(const TransformStep& step, const Model& model) {
  return !step.to.empty() && std::ranges::any_of(model.followed, [&](const auto& names) {
    return step.from.front().Match(names.first).has_value();
  });
}

absl::Status CheckModelType(const Transform& transform, const Model& model) {
  const ModelConfig* config = model.usable_config();
  if (transform.model_types.empty()) return absl::OkStatus();
  if (config == nullptr) return Invalid("it needs the model's config.json; give one with --config");
  if (std::ranges::count(transform.model_types, config->model_type()) > 0) return absl::OkStatus();
  return Invalid("it doesn't know the model type ", Quoted(config->model_type()), " of ",
                 Quoted(config->path()), ", only ",
                 Escaped(absl::StrJoin(transform.model_types, ", ")),
                 "; edit a copy from dtensor preset");
}

absl::Status Apply(const Transform& transform, Model& model, History& history) {
  DT_RETURN_IF_ERROR(CheckModelType(transform, model));
  bool has_matched = false;
  for (const TransformStep& step : transform.steps) {
    const auto holds = [&](const std::string& word) { return model.Is(word); };
    if ((!step.only_if.empty() && std::ranges::none_of(step.only_if, holds)) ||
        std::ranges::any_of(step.unless, holds))
      continue;
    if (step.op == Op::kExpect || step.op == Op::kRefuse) {
      DT_RETURN_IF_ERROR(CheckNames(step, model));
    } else if (step.op == Op::kConfig) {
      DT_RETURN_IF_ERROR(step.word == "hf"         ? AddHuggingFaceConfig(model)
                         : step.word == "megatron" ? AddMegatronEntries(model)
                                                   : CheckAgainstConfig(model));
      if (step.word != "check") model.transforms.push_back(step.ToJson({}));
    } else if (step.op == Op::kMerge) {
      DT_RETURN_IF_ERROR(WithContext(MergeAdapter(step.word, model), "merge"));
      model.transforms.push_back(step.ToJson({}));
    } else {
      DT_ASSIGN_OR_RETURN(const bool matched,
                          WithContext(RunStep(step, model, history), step.op_name()));
      has_matched |= matched;
      // A preset of ours is not mistyped, and is judged as a whole.
      if (matched || step.optional || !transform.preset.empty() || IsDoneAlready(step, model))
        continue;
      return Invalid(step.op_name(), " ", Quoted(step.from.front().text()),
                     " matches no tensor; see the names with dtensor inspect, or give the step "
                     "\"optional\": true");
    }
  }
  if (has_matched || transform.preset.empty()) return absl::OkStatus();
  return Invalid(
      "it matches no tensor; see the names with dtensor inspect, and its patterns with "
      "dtensor preset ",
      transform.preset);
}

}  // namespace

absl::Status ApplyTransforms(const std::vector<std::string>& transforms, Model& model) {
  History history;
  for (const std::string& text : transforms) {
    DT_ASSIGN_OR_RETURN(const Transform transform,
                        WithContext(Transform::Load(text), "--transform"));
    DT_RETURN_IF_ERROR(
        WithContext(Apply(transform, model, history),
                    transform.preset.empty() ? "--transform" : "--transform " + transform.preset));
  }
  return UpdateConfig(history.casts, model);
}

absl::Status ApplyPlannedSteps(const std::vector<std::string>& steps, Model& model) {
  DT_ASSIGN_OR_RETURN(
      Transform transform,
      WithContext(Transform::Load("[" + absl::StrJoin(steps, ",") + "]"), "--plan"));
  for (TransformStep& step : transform.steps) step.optional = true;
  History history{.is_stored = true};
  DT_RETURN_IF_ERROR(WithContext(Apply(transform, model, history), "--plan"));
  DT_RETURN_IF_ERROR(UpdateConfig(history.casts, model));
  // A stored plan must go on running.
  if (const absl::Status stale = std::exchange(model.stale_config, {}); !stale.ok())
    model.warnings.emplace_back(stale.message());
  return absl::OkStatus();
}

}  // namespace dtensor::models
