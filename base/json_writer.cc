#include "dtensor/base/json_writer.h"

#include <algorithm>
#include <cmath>
#include <ostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/internal/json_reader.h"

namespace dtensor {

JsonWriter& JsonWriter::Begin(char opener, char closer, Style style) {
  Literal({&opener, 1});
  scopes_.push_back({closer, style, /*empty=*/true});
  return *this;
}

JsonWriter& JsonWriter::End() {
  const Scope scope = scopes_.back();
  scopes_.pop_back();
  if (scope.style == kLinePerItem && !scope.empty) NewLine();
  text_ += scope.closer;
  if (text_.size() > 1 << 16) Flush();
  return *this;
}

JsonWriter& JsonWriter::Key(std::string_view key) {
  String(key);
  text_ += ": ";
  after_key_ = true;
  return *this;
}

JsonWriter& JsonWriter::String(std::string_view value) {
  const bool is_plain = std::ranges::all_of(
      value, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
  if (!is_plain) return Literal(JsonQuoted(value));
  Literal("\"");
  text_.append(value).push_back('"');
  return *this;
}

JsonWriter& JsonWriter::Integer(int64_t value) { return Literal(absl::AlphaNum(value).Piece()); }

JsonWriter& JsonWriter::Number(double value) {
  if (!std::isfinite(value)) return Null();
  const std::string text = absl::StrFormat("%.9g", value);
  return Literal(text.find_first_of(".e") == std::string::npos ? text + ".0" : text);
}

JsonWriter& JsonWriter::Strings(const std::vector<std::string>& values) {
  BeginList();
  for (const std::string& value : values) String(value);
  return End();
}

JsonWriter& JsonWriter::Verbatim(const std::vector<std::string>& values) {
  BeginList(kLinePerItem);
  for (const std::string& value : values) Literal(value);
  return End();
}

void JsonWriter::Finish() {
  text_ += '\n';
  Flush();
}

JsonWriter& JsonWriter::Literal(std::string_view text) {
  if (!std::exchange(after_key_, false) && !scopes_.empty()) {
    Scope& scope = scopes_.back();
    if (!std::exchange(scope.empty, false)) text_ += scope.style == kOneLine ? ", " : ",";
    if (scope.style == kLinePerItem) NewLine();
  }
  text_ += text;
  return *this;
}

void JsonWriter::NewLine() {
  text_ += '\n';
  text_.append(2 * std::ranges::count(scopes_, kLinePerItem, &Scope::style), ' ');
}

void JsonWriter::Flush() {
  if (out_ == nullptr) return;
  *out_ << text_;
  text_.clear();
}

}  // namespace dtensor
