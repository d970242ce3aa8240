#include "dtensor/models/internal/transform_steps.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/presets.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor::models {
namespace {

using Op = TransformStep::Op;

// How a step is written. A key that it lacks is empty.
struct Syntax {
  std::string_view name;
  bool takes_list;
  std::string_view target_key;
  bool has_dim;
  std::string_view size_key;
};

// In the order of Op.
constexpr Syntax kSyntax[] = {
    {"rename", false, "to", false, ""},       {"drop", false, "", false, ""},
    {"cast", false, "to", false, ""},         {"fuse", true, "into", true, ""},
    {"unfuse", false, "into", true, "sizes"}, {"pad", false, "", true, "multiple"},
    {"trim", false, "", true, "size"},        {"rope", false, "to", false, "head_dim"},
    {"stack", false, "into", false, ""},      {"quantize", false, "to", false, "block"},
    {"expect", true, "", false, ""},          {"refuse", true, "", false, ""},
    {"config", false, "", false, ""},
};

absl::StatusOr<std::vector<NamePattern>> ReadPatterns(const JsonValue& json, bool is_list) {
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items,
                      is_list ? json.AsList() : std::vector<JsonValue>{json});
  if (items.empty()) return json.Fail("the list is empty; give some names");
  std::vector<NamePattern> patterns;
  for (const JsonValue& item : items) {
    DT_ASSIGN_OR_RETURN(std::string text, item.AsString());
    DT_ASSIGN_OR_RETURN(NamePattern pattern, item.Locate(NamePattern::Parse(std::move(text))));
    patterns.push_back(std::move(pattern));
  }
  return patterns;
}

absl::Status ReadTarget(const JsonValue& json, TransformStep& step) {
  if (step.op == Op::kCast || step.op == Op::kQuantize) {
    DT_ASSIGN_OR_RETURN(step.dtype, ReadDType(json));
    if (step.op == Op::kQuantize && step.dtype != DType::kE4M3 && step.dtype != DType::kE5M2)
      return json.Fail("use \"e4m3\" or \"e5m2\"");
  } else if (step.op == Op::kRope) {
    DT_ASSIGN_OR_RETURN(const std::string order, json.AsString());
    if (order != "halves" && order != "pairs") return json.Fail("use \"halves\" or \"pairs\"");
    step.to_halves = order == "halves";
  } else {
    DT_ASSIGN_OR_RETURN(step.to, ReadPatterns(json, step.op == Op::kUnfuse));
    for (const std::vector<NamePattern>* patterns : {&step.from, &step.to}) {
      for (const NamePattern& pattern : *patterns) {
        DT_RETURN_IF_ERROR(json.Locate(pattern.CheckFilledBy(step.from.front())));
      }
    }
  }
  const auto has_number = [](const std::vector<NamePattern>& patterns) {
    return absl::StrContains(patterns.front().text(), NamePattern::kNumberCapture);
  };
  if (step.op == Op::kStack && (!has_number(step.from) || has_number(step.to)))
    return json.Fail("write {#} for the number of each part, and leave it out of the new name");
  return absl::OkStatus();
}

bool HasListOfSizes(Op op) { return op == Op::kUnfuse || op == Op::kQuantize; }

absl::Status ReadSizes(const JsonValue& json, TransformStep& step) {
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items,
                      HasListOfSizes(step.op) ? json.AsList() : std::vector<JsonValue>{json});
  if (step.op == Op::kUnfuse && items.size() != step.to.size()) {
    return json.Fail("give one size for each name");
  }
  if (step.op == Op::kQuantize && items.size() != 2)
    return json.Fail("give a block's rows and columns, like [128, 128]");
  for (const JsonValue& item : items) {
    DT_ASSIGN_OR_RETURN(Size size, Size::Read(item));
    step.sizes.push_back(std::move(size));
  }
  return absl::OkStatus();
}

absl::StatusOr<TransformStep> ReadStep(const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const auto fields, json.AsObject());
  const Syntax* syntax = std::ranges::find_if(
      kSyntax, [&](const Syntax& one) { return json.Find(one.name).has_value(); });
  if (syntax == std::end(kSyntax)) {
    return json.Fail(absl::StrCat(
        fields.empty() ? "this is empty" : "no transform has the key " + Quoted(fields[0].first),
        "; use rename, drop, cast, fuse, unfuse, stack, pad, trim, rope or quantize"));
  }
  std::vector<std::string_view> keys = {
      syntax->name,
      syntax->target_key,
      syntax->size_key,
      syntax->has_dim ? "dim" : "",
      syntax->target_key == "into" && syntax->has_dim ? "groups" : "",
      "optional"};
  std::erase(keys, "");
  DT_RETURN_IF_ERROR(json.CheckKeys(keys));

  TransformStep step{static_cast<Op>(syntax - kSyntax)};
  DT_ASSIGN_OR_RETURN(step.from, ReadPatterns(json[syntax->name], syntax->takes_list));
  if (step.op == Op::kConfig && step.from.front().text() != "hf") {
    return json["config"].Fail("the only config that can be made is \"hf\"");
  }
  if (!syntax->target_key.empty()) DT_RETURN_IF_ERROR(ReadTarget(json[syntax->target_key], step));
  if (!syntax->size_key.empty() && (step.op != Op::kUnfuse || json.Find("sizes"))) {
    DT_RETURN_IF_ERROR(ReadSizes(json[syntax->size_key], step));
  }
  if (const auto dim = json.Find("dim")) {
    DT_ASSIGN_OR_RETURN(step.dim, dim->AsInt());
  }
  if (const auto groups = json.Find("groups")) {
    DT_ASSIGN_OR_RETURN(step.groups, Size::Read(*groups));
  }
  if (const auto optional = json.Find("optional")) {
    DT_ASSIGN_OR_RETURN(step.optional, optional->AsBool());
  }
  return step;
}

// A list of steps, one step, or a preset's object.
absl::StatusOr<std::vector<TransformStep>> ParseSteps(std::string_view text) {
  DT_ASSIGN_OR_RETURN(JsonValue json, JsonValue::Parse(text));
  std::vector<JsonValue> items = {json};
  if (json.Find("transforms")) {
    DT_RETURN_IF_ERROR(json.CheckVersion(1));
    DT_RETURN_IF_ERROR(json.CheckKeys({"version", "about", "transforms"}));
    DT_ASSIGN_OR_RETURN(items, json["transforms"].AsList());
  } else if (!json.is_object()) {
    DT_ASSIGN_OR_RETURN(items, json.AsList());
  }
  std::vector<TransformStep> steps;
  for (const JsonValue& item : items) {
    DT_ASSIGN_OR_RETURN(TransformStep step, ReadStep(item));
    steps.push_back(std::move(step));
  }
  return steps;
}

void WritePatterns(const std::vector<NamePattern>& patterns, bool is_list, JsonWriter& json) {
  if (is_list) json.BeginList();
  for (const NamePattern& pattern : patterns) json.String(pattern.text());
  if (is_list) json.End();
}

}  // namespace

std::string_view TransformStep::op_name() const { return kSyntax[static_cast<int>(op)].name; }

std::string TransformStep::ToJson(const std::vector<int64_t>& numbers, int64_t group_count) const {
  const Syntax& syntax = kSyntax[static_cast<int>(op)];
  JsonWriter json;
  WritePatterns(from, syntax.takes_list, json.BeginObject().Key(syntax.name));
  if (!to.empty()) WritePatterns(to, op == Op::kUnfuse, json.Key(syntax.target_key));
  if (syntax.has_dim) json.Key("dim").Integer(dim);
  if (!numbers.empty()) {
    json.Key(syntax.size_key);
    HasListOfSizes(op) ? json.Integers(numbers) : json.Integer(numbers.front());
  }
  if (group_count != 1) json.Key("groups").Integer(group_count);
  if (op == Op::kCast || op == Op::kQuantize) json.Key("to").String(ToString(dtype));
  if (op == Op::kRope) json.Key("to").String(to_halves ? "halves" : "pairs");
  return json.End().text();
}

absl::StatusOr<Transform> Transform::Load(const std::string& text) {
  Transform transform;
  if (const Preset* preset = FindPreset(text); preset != nullptr && !preset->is_layout()) {
    transform.preset = preset->name;
    DT_ASSIGN_OR_RETURN(transform.steps, ParseSteps(preset->text));
  } else if (LooksLikeJson(text) && access(text.c_str(), F_OK) != 0) {
    DT_ASSIGN_OR_RETURN(transform.steps, ParseSteps(text));
  } else if (access(text.c_str(), F_OK) == 0 || absl::StrContains(text, '/') ||
             absl::EndsWithIgnoreCase(text, ".json")) {
    DT_ASSIGN_OR_RETURN(const std::string contents, ReadDocumentFile(text));
    DT_ASSIGN_OR_RETURN(transform.steps, WithContext(ParseSteps(contents), Quoted(text)));
  } else {
    return Invalid("unknown transform ", Quoted(text), "; use one of ", ListPresets(false),
                   ", a JSON list, or a file");
  }
  return transform;
}

}  // namespace dtensor::models
