#include "dtensor/base/name_pattern.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_split.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

constexpr size_t kNone = std::string_view::npos;

// The length of the set that `glob` begins with, such as [!a-c] or [[:digit:]], or 0 if none ends.
size_t LengthOfSet(std::string_view glob) {
  const size_t first = glob.starts_with("[!") || glob.starts_with("[^") ? 2 : 1;
  for (size_t at = first; at < glob.size(); ++at) {
    if (glob[at] == ']' && at > first) return at + 1;
    if (glob[at] == '\\') {
      ++at;
    } else if (glob.substr(at).starts_with("[:") && glob.find(":]", at + 2) != kNone) {
      at = glob.find(":]", at + 2) + 1;
    }
  }
  return 0;
}

std::bitset<256> MembersOf(const std::string& set) {
  std::bitset<256> members;
  for (int code = 1; code < 256; ++code) {
    const char name[] = {static_cast<char>(code), 0};
    members[code] = fnmatch(set.c_str(), name, 0) == 0;
  }
  return members;
}

}  // namespace

absl::StatusOr<NamePattern> NamePattern::Parse(std::string text) {
  NamePattern pattern(text);
  int stars = 0;
  std::set<std::string> captures;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '*') {
      pattern.tokens_.push_back({Token::kAnything, absl::StrCat("*", ++stars)});
    } else if (text[at] == '{' || text[at] == '}') {
      const size_t end = text.find_first_of("{}*", at + 1);
      if (text[at] == '}' || end == kNone || text[end] != '}' || end == at + 1)
        return Invalid("the braces in ", Quoted(text), " don't pair up; write a capture like {n}");
      const std::string capture = text.substr(at, end + 1 - at);
      pattern.tokens_.push_back(
          {.kind = capture == kNumberCapture ? Token::kNumber : Token::kAnything,
           .text = capture,
           .shortest = 1});
      pattern.repeats_a_capture_ |= !captures.insert(pattern.tokens_.back().text).second;
      at = end;
    } else {
      pattern.AddText(text[at]);
    }
  }
  return pattern;
}

NamePattern NamePattern::Glob(std::string text) {
  NamePattern pattern(std::move(text));
  pattern.AddGlob(pattern.text_, Token::kAnything);
  return pattern;
}

NamePattern NamePattern::GlobOfParts(std::string text) {
  NamePattern pattern(std::move(text));
  pattern.is_by_parts_ = true;
  if (pattern.text_.empty()) return pattern;
  for (const std::string_view part : absl::StrSplit(pattern.text_, '.')) {
    if (part == "**") {
      pattern.tokens_.push_back({Token::kParts});
    } else {
      pattern.AddGlob(part, Token::kWithinPart);
      pattern.AddText('.');
    }
  }
  return pattern;
}

void NamePattern::AddText(char character) {
  if (tokens_.empty() || tokens_.back().kind != Token::kText) tokens_.push_back({Token::kText});
  tokens_.back().text += character;
}

void NamePattern::AddGlob(std::string_view glob, Token::Kind star) {
  for (size_t length = 1; !glob.empty(); glob.remove_prefix(length)) {
    length = glob[0] == '['    ? std::max<size_t>(LengthOfSet(glob), 1)
             : glob[0] == '\\' ? std::min<size_t>(glob.size(), 2)
                               : 1;
    if (glob[0] == '*') {
      tokens_.push_back({star});
    } else if (glob[0] == '?' || (glob[0] == '[' && length > 1) || glob == "\\") {
      Token& one =
          tokens_.emplace_back(Token::kOneOf, "", MembersOf(std::string(glob.substr(0, length))));
      if (is_by_parts_) one.characters.reset('.');
    } else {
      AddText(glob[length - 1]);
    }
  }
}

// Placing what follows a wildcard as early as it can go leaves the most room for the rest. So after
// a mismatch only the last wildcard need take more, or the last ** if that one has filled its part.
NamePattern::Places NamePattern::Place(std::string_view name) const {
  Places begins(tokens_.size() + 1);
  size_t last_star = kNone, last_parts = kNone;
  for (size_t next = 0;;) {
    const size_t at = begins[next];
    if (next == tokens_.size()) {
      if (at == name.size()) return begins;
    } else if (const Token& token = tokens_[next]; token.kind == Token::kText) {
      if (name.substr(at).starts_with(token.text)) {
        begins[++next] = at + token.text.size();
        continue;
      }
    } else if (token.kind == Token::kOneOf) {
      if (at < name.size() && token.characters[static_cast<uint8_t>(name[at])]) {
        begins[++next] = at + 1;
        continue;
      }
    } else if (token.kind == Token::kNumber) {
      const size_t end = std::min(name.find_first_not_of("0123456789", at), name.size());
      if (end > at) {
        begins[++next] = end;
        continue;
      }
    } else if (at + token.shortest <= name.size()) {
      last_star = token.kind == Token::kParts ? kNone : next;
      if (token.kind == Token::kParts) last_parts = next;
      begins[++next] = at + token.shortest;
      continue;
    }
    const size_t end = last_star == kNone ? name.size() : begins[last_star + 1];
    if (end < name.size() && (!is_by_parts_ || name[end] != '.')) {
      next = last_star + 1;
      // A wildcard that takes anything goes straight to where what follows it could begin.
      const bool skips =
          !is_by_parts_ && (next == tokens_.size() || tokens_[next].kind == Token::kText);
      begins[next] = !skips                   ? end + 1
                     : next == tokens_.size() ? name.size()
                                              : name.find(tokens_[next].text, end + 1);
      if (begins[next] == kNone) return {};
    } else if (last_parts != kNone && begins[last_parts + 1] < name.size()) {
      next = last_parts + 1;
      begins[next] = name.find('.', begins[next]) + 1;
      last_star = kNone;
    } else {
      return {};
    }
  }
}

std::optional<NamePattern::Captures> NamePattern::Match(std::string_view name) const {
  const std::string dotted = is_by_parts_ && !name.empty() ? absl::StrCat(name, ".") : "";
  if (is_by_parts_) name = dotted;
  const Places begins = FitsAtEnds(name) ? Place(name) : Places();
  if (begins.empty()) return std::nullopt;
  Captures captures;
  for (size_t i = 0; i < tokens_.size(); ++i) {
    if (tokens_[i].kind == Token::kText || tokens_[i].text.empty()) continue;
    const std::string_view taken = name.substr(begins[i], begins[i + 1] - begins[i]);
    if (captures.emplace(tokens_[i].text, taken).first->second != taken) return std::nullopt;
  }
  return captures;
}

absl::Status NamePattern::CheckFilledBy(const NamePattern& other) const {
  for (const Token& token : tokens_) {
    const auto fills = [&](const Token& one) {
      return one.kind == token.kind && one.text == token.text;
    };
    if (token.kind == Token::kText || std::ranges::any_of(other.tokens_, fills)) continue;
    return Invalid(Quoted(text_), " has a ", token.text.front() == '*' ? "*" : Escaped(token.text),
                   " that ", Quoted(other.text_), " lacks; use the same captures in both");
  }
  return absl::OkStatus();
}

std::string NamePattern::Fill(const Captures& captures) const {
  std::string name;
  for (const Token& token : tokens_)
    name += token.kind == Token::kText ? token.text : captures.at(token.text);
  return name;
}

}  // namespace dtensor
