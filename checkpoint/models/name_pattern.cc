#include "dtensor/checkpoint/models/name_pattern.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {

absl::StatusOr<NamePattern> NamePattern::Parse(std::string text) {
  NamePattern pattern;
  int stars = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '*' && text[at] != '{' && text[at] != '}') {
      pattern.literals_.back() += text[at];
      continue;
    }
    if (text[at] == '*') {
      pattern.wildcards_.push_back(absl::StrCat("*", ++stars));
    } else {
      const size_t end = text.find_first_of("{}*", at + 1);
      if (text[at] == '}' || end == std::string::npos || text[end] != '}' || end == at + 1) {
        return Invalid("the braces in ", Quoted(text), " don't pair up; write a capture like {n}");
      }
      pattern.wildcards_.push_back(text.substr(at, end + 1 - at));
      at = end;
    }
    pattern.literals_.emplace_back();
  }
  pattern.text_ = std::move(text);
  return pattern;
}

std::optional<NamePattern::Captures> NamePattern::Match(std::string_view name) const {
  if (!absl::ConsumePrefix(&name, literals_.front())) return std::nullopt;
  if (is_literal()) return name.empty() ? std::optional(Captures()) : std::nullopt;
  if (!absl::ConsumeSuffix(&name, literals_.back())) return std::nullopt;
  // Placing each literal as early as it can go leaves the most room for the rest, so nothing needs
  // to be tried twice.
  Captures captures;
  for (size_t i = 0; i < wildcards_.size(); ++i) {
    const size_t least = wildcards_[i].front() == '*' ? 0 : 1;
    const bool is_last = i + 1 == wildcards_.size();
    const size_t length = is_last ? name.size() : name.find(literals_[i + 1], least);
    if (length == std::string_view::npos || length < least) return std::nullopt;
    const auto [captured, is_new] = captures.emplace(wildcards_[i], name.substr(0, length));
    if (!is_new && captured->second != name.substr(0, length)) return std::nullopt;
    if (!is_last) name.remove_prefix(length + literals_[i + 1].size());
  }
  return captures;
}

absl::Status NamePattern::CheckFilledBy(const NamePattern& other) const {
  for (const std::string& wildcard : wildcards_) {
    if (std::ranges::count(other.wildcards_, wildcard) > 0) continue;
    return Invalid(Quoted(text_), " has a ", wildcard.front() == '*' ? "*" : Escaped(wildcard),
                   " that ", Quoted(other.text_), " lacks; use the same captures in both");
  }
  return absl::OkStatus();
}

std::string NamePattern::Fill(const Captures& captures) const {
  std::string name = literals_.front();
  for (size_t i = 0; i < wildcards_.size(); ++i) {
    absl::StrAppend(&name, captures.at(wildcards_[i]), literals_[i + 1]);
  }
  return name;
}

}  // namespace dtensor::checkpoint
