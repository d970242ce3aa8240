#include "dtensor/placement/layout_rules.h"

#include <unistd.h>

#include "absl/strings/match.h"
#include "dtensor/base/internal/s3/objects.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor {
namespace {

absl::StatusOr<LayoutRules> ReadRules(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckVersion(kLayoutVersion));
  if (json.Find("summary"))
    return Invalid("this is a plan, not a layout; pass it to dtensor run --plan");
  DT_RETURN_IF_ERROR(json.CheckKeys(
      {"$schema", "version", "mesh", "placements", "order", "chunk", "shards", "flat", "tensors"}));
  DT_ASSIGN_OR_RETURN(const LayoutKeys top, LayoutKeys::Read(json));
  std::vector<LayoutRules::Rule> rules;
  if (const auto listed = json.Find("tensors")) {
    DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, listed->AsList());
    for (const JsonValue& item : items) {
      DT_RETURN_IF_ERROR(
          item.CheckKeys({"match", "mesh", "placements", "order", "chunk", "shards", "flat"}));
      DT_ASSIGN_OR_RETURN(std::string match, item["match"].AsString());
      DT_ASSIGN_OR_RETURN(const LayoutKeys keys, LayoutKeys::Read(item));
      DT_ASSIGN_OR_RETURN(Layout layout, item.Locate(keys.Over(top).Assemble()));
      rules.push_back({std::move(match), std::move(layout)});
    }
  }
  // Rules may leave the top level incomplete: just the mesh, or just the placements.
  std::optional<Layout> fallback;
  if (rules.empty() || top.sharding_spec || (top.mesh && top.placements)) {
    DT_ASSIGN_OR_RETURN(fallback, top.Assemble());
  }
  return LayoutRules(std::move(rules), std::move(fallback));
}

}  // namespace

bool LayoutRules::Rule::Matches(const std::string& name) const {
  // A name with brackets or stars in it can be given as it is.
  return match == name || NamePattern::Glob(match).Matches(name);
}

LayoutRules::LayoutRules(std::vector<Rule> rules, std::optional<Layout> fallback)
    : rules_(std::move(rules)), fallback_(std::move(fallback)) {
  for (size_t i = 0; i < rules_.size(); ++i) {
    first_by_match_.try_emplace(rules_[i].match, i);
    if (rules_[i].match.find_first_of("*?[\\") != std::string::npos)
      with_wildcards_.emplace_back(i, NamePattern::Glob(rules_[i].match));
  }
}

absl::StatusOr<LayoutRules> LayoutRules::Parse(std::string_view text) {
  if (!LooksLikeJson(text)) {
    DT_ASSIGN_OR_RETURN(Layout layout, Layout::Parse(text));
    return LayoutRules({}, std::move(layout));
  }
  DT_ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(text));
  return ReadRules(json);
}

absl::StatusOr<LayoutRules> LayoutRules::Load(const std::string& text_or_path) {
  const bool exists = s3::IsUrl(text_or_path) || access(text_or_path.c_str(), F_OK) == 0;
  const bool looks_like_path =
      !LooksLikeJson(text_or_path) &&
      (absl::EndsWithIgnoreCase(text_or_path, ".json") || absl::StrContains(text_or_path, '/'));
  if (!exists && !looks_like_path) return Parse(text_or_path);
  DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(text_or_path));
  return WithContext(Parse(text), Quoted(text_or_path));
}

absl::StatusOr<Layout> LayoutRules::Find(std::string_view name) const {
  if (const Rule* rule = FindRule(name)) return rule->layout;
  if (fallback_) return *fallback_;
  return Invalid("no rule matches tensor ", Quoted(name),
                 "; add one, or give the top level a mesh and placements");
}

absl::StatusOr<LayoutRules::Choice> LayoutRules::Choose(std::string_view name, int ndim) const {
  if (const Rule* rule = FindRule(name)) return Choice{rule->layout};
  DT_ASSIGN_OR_RETURN(Layout fallback, Find(name));
  Choice choice{std::move(fallback)};
  const auto lacks = [&](int dim) { return dim >= ndim || dim < -ndim; };
  if (const auto* chunks = std::get_if<ChunkSpec>(&choice.layout.spec());
      chunks != nullptr && lacks(chunks->dim)) {
    DT_ASSIGN_OR_RETURN(Layout layout, Layout::Replicated(chunks->ranks));
    return Choice{std::move(layout), true};
  }
  if (choice.layout.mesh_spec() == nullptr) return choice;
  MeshSpec spec = *choice.layout.mesh_spec();
  for (Placement& placement : spec.placements) {
    const auto* shard = std::get_if<Shard>(&placement);
    if (shard == nullptr || !lacks(shard->dim)) continue;
    placement = Replicate{};
    choice.replicated_for_lack_of_dim = true;
  }
  if (choice.replicated_for_lack_of_dim) {
    DT_ASSIGN_OR_RETURN(choice.layout, Layout::Create(std::move(spec)));
  }
  return choice;
}

const LayoutRules::Rule* LayoutRules::FindRule(std::string_view name) const {
  const auto named = first_by_match_.find(name);
  const size_t first = named != first_by_match_.end() ? named->second : rules_.size();
  for (const auto& [index, pattern] : with_wildcards_) {
    if (index > first) break;
    if (pattern.Matches(name)) return &rules_[index];
  }
  return first < rules_.size() ? &rules_[first] : nullptr;
}

}  // namespace dtensor
