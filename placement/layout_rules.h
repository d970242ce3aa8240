#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/placement/layout.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Layouts for many tensors, chosen by name.
class LayoutRules {
 public:
  struct Rule {
    bool Matches(const std::string& name) const;

    // A glob for the whole name: * matches anything, dots too; ? one character; [0-3] a set.
    std::string match;
    Layout layout;
  };

  struct Choice {
    Layout layout;
    // The default layout shards a dim that the tensor lacks, so those axes replicate instead.
    bool replicated_for_lack_of_dim = false;
  };

  // The first rule that matches wins. A tensor that none matches takes `fallback`.
  LayoutRules(std::vector<Rule> rules, std::optional<Layout> fallback);

  // Short text or JSON.
  static absl::StatusOr<LayoutRules> Parse(std::string_view text);
  // The same, or the path of a file that holds either.
  static absl::StatusOr<LayoutRules> Load(const std::string& text_or_path);

  // The layout as it is written.
  absl::StatusOr<Layout> Find(std::string_view name) const;
  // The layout for one tensor of a state dict, where biases and scalars lack some dims.
  absl::StatusOr<Choice> Choose(std::string_view name, int ndim) const;

  const std::vector<Rule>& rules() const { return rules_; }
  const std::optional<Layout>& fallback() const { return fallback_; }
  // Internal. Null if none matches.
  const Rule* FindRule(std::string_view name) const;

 private:
  std::vector<Rule> rules_;
  std::optional<Layout> fallback_;
  // A file may have a rule for each of its tensors, so those are looked up.
  std::map<std::string, size_t, std::less<>> first_by_match_;
  std::vector<std::pair<size_t, NamePattern>> with_wildcards_;
};

}  // namespace dtensor

#pragma GCC visibility pop
