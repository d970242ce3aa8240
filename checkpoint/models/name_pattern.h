#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::checkpoint {

// A pattern for whole tensor names. * matches anything, dots too. {x} matches at least one
// character, and captures it. Each takes as little as it can, from the left.
class NamePattern {
 public:
  // The n-th * is captured too, and fills the n-th * of another pattern.
  using Captures = std::map<std::string, std::string>;

  static absl::StatusOr<NamePattern> Parse(std::string text);

  std::optional<Captures> Match(std::string_view name) const;
  // Fails unless `other` captures all that this pattern needs.
  absl::Status CheckFilledBy(const NamePattern& other) const;
  std::string Fill(const Captures& captures) const;

  const std::string& text() const { return text_; }
  bool is_literal() const { return wildcards_.empty(); }

 private:
  NamePattern() = default;

  std::string text_;
  // literals_[0], wildcards_[0], literals_[1] and so on.
  std::vector<std::string> literals_ = {""};
  std::vector<std::string> wildcards_;
};

}  // namespace dtensor::checkpoint
