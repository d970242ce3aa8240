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
    {"cast", false, "to", false, ""},         {"fuse", true, "into", true, "sizes"},
    {"unfuse", false, "into", true, "sizes"}, {"pad", false, "", true, "multiple"},
    {"trim", false, "", true, "size"},        {"rope", false, "to", false, "head_dim"},
    {"stack", false, "into", false, ""},      {"unstack", false, "into", false, ""},
    {"transpose", false, "", false, ""},      {"quantize", false, "to", false, "block"},
    {"merge", false, "", false, ""},          {"expect", true, "", false, ""},
    {"refuse", true, "", false, ""},          {"config", false, "", false, ""},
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

std::vector<std::string_view> KeysOf(const Syntax& syntax) {
  std::vector<std::string_view> keys = {syntax.name, syntax.target_key, syntax.size_key,
                                        syntax.has_dim ? "dim" : ""};
  std::erase(keys, "");
  if (syntax.size_key == "sizes") keys.insert(keys.end(), {"groups", "skips_misfits"});
  if (syntax.name == "expect" || syntax.name == "refuse") keys.emplace_back("why");
  if (syntax.name == "transpose") keys.emplace_back("dims");
  keys.insert(keys.end(), {"optional", "except", "if", "unless"});
  return keys;
}

absl::Status UnknownStep(const JsonValue& json) {
  std::string fault = "this names no step";
  const auto fields = *json.AsObject();
  for (const auto& [key, value] : fields) {
    if (std::ranges::any_of(
            kSyntax, [&](const Syntax& one) { return std::ranges::count(KeysOf(one), key) > 0; }))
      continue;
    fault = "unknown step " + Quoted(key);
    // A step's own key has its pattern.
    if (value.is_string()) break;
  }
  return json.Fail(fault +
                   "; use rename, drop, cast, fuse, unfuse, stack, unstack, transpose, pad, trim, "
                   "rope, quantize or merge");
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
    // Unstacking makes its own numbers.
    const NamePattern filler = step.op != Op::kUnstack
                                   ? step.from.front()
                                   : *NamePattern::Parse(step.from.front().text() + "{#}");
    for (const std::vector<NamePattern>* patterns : {&step.from, &step.to}) {
      for (const NamePattern& pattern : *patterns)
        DT_RETURN_IF_ERROR(json.Locate(pattern.CheckFilledBy(filler)));
    }
  }
  const auto has_number = [](const std::vector<NamePattern>& patterns) {
    return absl::StrContains(patterns.front().text(), NamePattern::kNumberCapture);
  };
  if (step.op == Op::kStack && (!has_number(step.from) || has_number(step.to)))
    return json.Fail("write {#} for the number of each part, and leave it out of the new name");
  if (step.op == Op::kUnstack && (has_number(step.from) || !has_number(step.to)))
    return json.Fail("write {#} for the number of each part, in the new name alone");
  return absl::OkStatus();
}

bool HasListOfSizes(Op op) { return op == Op::kFuse || op == Op::kUnfuse || op == Op::kQuantize; }

absl::Status ReadSizes(const JsonValue& json, TransformStep& step) {
  if (step.op == Op::kQuantize && json.is_string()) {
    step.word = *json.AsString();
    return step.word == "row" || step.word == "tensor"
               ? absl::OkStatus()
               : json.Fail("use \"row\", \"tensor\", or a block like [128, 128]");
  }
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items,
                      HasListOfSizes(step.op) ? json.AsList() : std::vector<JsonValue>{json});
  if (step.op != Op::kQuantize && HasListOfSizes(step.op) &&
      items.size() != (step.op == Op::kFuse ? step.from : step.to).size()) {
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

absl::Status ReadOptions(const JsonValue& json, TransformStep& step) {
  if (const auto dim = json.Find("dim")) {
    DT_ASSIGN_OR_RETURN(step.dim, dim->AsInt());
  }
  if (const auto list = json.Find("dims")) {
    DT_ASSIGN_OR_RETURN(const std::vector<int> dims, list->AsListOf(&JsonValue::AsInt));
    if (dims.size() != 2) return list->Fail("give the two dims to swap, like [0, 1]");
    std::tie(step.dim, step.other_dim) = std::pair(dims[0], dims[1]);
  }
  if (const auto groups = json.Find("groups")) {
    DT_ASSIGN_OR_RETURN(step.groups, Size::Read(*groups));
  }
  if (const auto why = json.Find("why")) {
    DT_ASSIGN_OR_RETURN(step.word, why->AsString());
  }
  if (const auto except = json.Find("except")) {
    DT_ASSIGN_OR_RETURN(step.except, ReadPatterns(*except, except->is_list()));
  }
  for (const auto& [key, flag] :
       {std::pair{"optional", &step.optional}, {"skips_misfits", &step.skips_misfits}}) {
    DT_ASSIGN_OR_RETURN(*flag, json.Find(key) ? json[key].AsBool() : false);
  }
  for (const auto& [key, words] : {std::pair{"if", &step.only_if}, {"unless", &step.unless}}) {
    if (!json.Find(key)) continue;
    DT_ASSIGN_OR_RETURN(*words, json[key].AsListOf(&JsonValue::AsString));
  }
  return absl::OkStatus();
}

absl::StatusOr<TransformStep> ReadStep(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.AsObject().status());
  const Syntax* syntax = std::ranges::find_if(
      kSyntax, [&](const Syntax& one) { return json.Find(one.name).has_value(); });
  if (syntax == std::end(kSyntax)) return UnknownStep(json);
  DT_RETURN_IF_ERROR(json.CheckKeys(KeysOf(*syntax)));

  TransformStep step{static_cast<Op>(syntax - kSyntax)};
  const JsonValue subject = json[syntax->name];
  if (step.op == Op::kMerge || step.op == Op::kConfig) {
    DT_ASSIGN_OR_RETURN(step.word, subject.AsString());
  } else {
    DT_ASSIGN_OR_RETURN(step.from, ReadPatterns(subject, syntax->takes_list));
  }
  if (step.op == Op::kConfig && step.word != "hf" && step.word != "megatron" &&
      step.word != "check")
    return subject.Fail("use \"hf\", \"megatron\" or \"check\"");
  if (!syntax->target_key.empty()) DT_RETURN_IF_ERROR(ReadTarget(json[syntax->target_key], step));
  if (!syntax->size_key.empty() && (syntax->size_key != "sizes" || json.Find("sizes")))
    DT_RETURN_IF_ERROR(ReadSizes(json[syntax->size_key], step));
  DT_RETURN_IF_ERROR(ReadOptions(json, step));
  return step;
}

// A list of steps, one step, or a preset's object.
absl::Status ParseSteps(std::string_view text, Transform& transform) {
  DT_ASSIGN_OR_RETURN(JsonValue json, JsonValue::Parse(text));
  std::vector<JsonValue> items = {json};
  if (json.Find("transforms")) {
    DT_RETURN_IF_ERROR(json.CheckVersion(1));
    DT_RETURN_IF_ERROR(json.CheckKeys({"version", "about", "model_types", "transforms"}));
    DT_ASSIGN_OR_RETURN(items, json["transforms"].AsList());
    if (const auto types = json.Find("model_types")) {
      DT_ASSIGN_OR_RETURN(transform.model_types, types->AsListOf(&JsonValue::AsString));
    }
  } else if (!json.is_object()) {
    DT_ASSIGN_OR_RETURN(items, json.AsList());
  }
  for (const JsonValue& item : items) {
    DT_ASSIGN_OR_RETURN(TransformStep step, ReadStep(item));
    transform.steps.push_back(std::move(step));
  }
  return absl::OkStatus();
}

void WritePatterns(const std::vector<NamePattern>& patterns, bool is_list,
                   const NamePattern::Captures* captures, JsonWriter& json) {
  if (is_list) json.BeginList();
  for (const NamePattern& pattern : patterns)
    json.String(captures != nullptr ? pattern.Fill(*captures) : pattern.text());
  if (is_list) json.End();
}

}  // namespace

std::string_view TransformStep::op_name() const { return kSyntax[static_cast<int>(op)].name; }

std::string TransformStep::ToJson(const std::vector<int64_t>& numbers, int64_t group_count,
                                  const NamePattern::Captures* captures) const {
  const Syntax& syntax = kSyntax[static_cast<int>(op)];
  JsonWriter json;
  json.BeginObject().Key(syntax.name);
  if (from.empty()) return json.String(word).End().text();
  WritePatterns(from, syntax.takes_list, captures, json);
  if (!to.empty()) WritePatterns(to, op == Op::kUnfuse, captures, json.Key(syntax.target_key));
  if (op == Op::kTranspose) json.Key("dims").Integers(std::array{dim, other_dim});
  if (!word.empty()) json.Key(syntax.size_key).String(word);
  if (syntax.has_dim) json.Key("dim").Integer(dim);
  if (!numbers.empty()) {
    json.Key(syntax.size_key);
    HasListOfSizes(op) ? json.Integers(numbers) : json.Integer(numbers.front());
  }
  if (group_count != 1) json.Key("groups").Integer(group_count);
  if (op == Op::kCast || op == Op::kQuantize) json.Key("to").String(ToString(dtype));
  if (op == Op::kRope) json.Key("to").String(to_halves ? "halves" : "pairs");
  if (!except.empty()) WritePatterns(except, true, nullptr, json.Key("except"));
  if (skips_misfits) json.Key("skips_misfits").Bool(true);
  return json.End().text();
}

absl::StatusOr<Transform> Transform::Load(const std::string& text) {
  Transform transform;
  if (const Preset* preset = FindPreset(text); preset != nullptr && !preset->is_layout()) {
    transform.preset = preset->name;
    DT_RETURN_IF_ERROR(ParseSteps(preset->text, transform));
  } else if (LooksLikeJson(text) && access(text.c_str(), F_OK) != 0) {
    DT_RETURN_IF_ERROR(ParseSteps(text, transform));
  } else if (access(text.c_str(), F_OK) == 0 || absl::StrContains(text, '/') ||
             absl::EndsWithIgnoreCase(text, ".json")) {
    DT_ASSIGN_OR_RETURN(const std::string contents, ReadDocumentFile(text));
    DT_RETURN_IF_ERROR(WithContext(ParseSteps(contents, transform), Quoted(text)));
  } else {
    return Invalid("unknown transform ", Quoted(text), "; use one of ", ListPresets(false),
                   ", a JSON list, or a file");
  }
  return transform;
}

}  // namespace dtensor::models
