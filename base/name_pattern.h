#pragma once

#include <bitset>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// A pattern for whole names of tensors or modules. It has three notations, since what is a wildcard
// in one is plain text in another. Each wildcard takes as little as it can, from the left.
class NamePattern {
 public:
  // The n-th * is captured too, and fills the n-th * of another pattern.
  using Captures = std::map<std::string, std::string>;

  // The capture that takes a run of digits.
  static constexpr const char* kNumberCapture = "{#}";

  // * matches anything, dots too. {x} matches at least one character, and captures it.
  static absl::StatusOr<NamePattern> Parse(std::string text);
  // As in a shell: * matches anything, dots too; ? one character; [0-3] a set; and \ escapes.
  static NamePattern Glob(std::string text);
  // A glob for each dotted part of a name, or ** for any number of parts.
  static NamePattern GlobOfParts(std::string text);

  bool Matches(std::string_view name) const {
    if (is_by_parts_ || repeats_a_capture_) return Match(name).has_value();
    return FitsAtEnds(name) && !Place(name).empty();
  }
  std::optional<Captures> Match(std::string_view name) const;
  // These two are for patterns from Parse. It fails unless `other` captures all that this needs.
  absl::Status CheckFilledBy(const NamePattern& other) const;
  std::string Fill(const Captures& captures) const;

  const std::string& text() const { return text_; }
  bool is_literal() const {
    return tokens_.empty() || (tokens_.size() == 1 && tokens_[0].kind == Token::kText);
  }

 private:
  struct Token {
    enum Kind : uint8_t { kText, kOneOf, kNumber, kAnything, kWithinPart, kParts };

    Kind kind;
    // The text itself, or the name of a capture.
    std::string text = {};
    std::bitset<256> characters = {};
    size_t shortest = 0;
  };

  explicit NamePattern(std::string text) : text_(std::move(text)) {}

  void AddText(char character);
  void AddGlob(std::string_view glob, Token::Kind star);
  // A preset tries dozens of patterns on every name, and nearly all fail at one character here.
  bool FitsAtEnds(std::string_view name) const {
    if (tokens_.empty()) return true;
    if (const std::string& last = tokens_.back().text;
        tokens_.back().kind == Token::kText &&
        (name.size() < last.size() || name[name.size() - last.size()] != last[0] ||
         !name.ends_with(last)))
      return false;
    return tokens_.front().kind != Token::kText || name.starts_with(tokens_.front().text);
  }
  // Where each token begins in `name`, and then its end. Empty if it doesn't match.
  using Places = absl::InlinedVector<size_t, 8>;
  Places Place(std::string_view name) const;

  std::string text_;
  std::vector<Token> tokens_;
  // Then every part of the pattern, and of a name, is matched with a dot after it.
  bool is_by_parts_ = false;
  bool repeats_a_capture_ = false;
};

}  // namespace dtensor

#pragma GCC visibility pop
