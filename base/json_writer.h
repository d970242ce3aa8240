#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Writes JSON as it goes, in the order given, so that output is the same to the byte and a large
// plan is never held whole.
class JsonWriter {
 public:
  enum Style { kOneLine, kLinePerItem };

  // Collects the text.
  JsonWriter() = default;
  // Passes the text on to `out`. Call Finish at the end.
  explicit JsonWriter(std::ostream& out) : out_(&out) {}

  JsonWriter& BeginObject(Style style = kOneLine) { return Begin('{', '}', style); }
  JsonWriter& BeginList(Style style = kOneLine) { return Begin('[', ']', style); }
  // Closes the innermost object or list.
  JsonWriter& End();

  JsonWriter& Key(std::string_view key);
  JsonWriter& String(std::string_view value);
  JsonWriter& Integer(int64_t value);
  // With nine significant digits.
  JsonWriter& Number(double value);
  JsonWriter& Bool(bool value) { return Literal(value ? "true" : "false"); }
  JsonWriter& Null() { return Literal("null"); }

  template <typename Values>
  JsonWriter& Integers(const Values& values) {
    BeginList();
    for (const int64_t value : values) Integer(value);
    return End();
  }
  JsonWriter& Strings(const std::vector<std::string>& values);
  // A list of values that are JSON already.
  JsonWriter& Verbatim(const std::vector<std::string>& values);

  // A key and its value, in the form that suits the value's type.
  template <typename T>
  JsonWriter& Field(std::string_view key, const T& value) {
    return Key(key).Value(value);
  }

  const std::string& text() const { return text_; }
  // Ends the line, and passes on what is left.
  void Finish();

 private:
  struct Scope {
    char closer;
    Style style;
    bool empty;
  };

  JsonWriter& Value(std::same_as<bool> auto value) { return Bool(value); }
  JsonWriter& Value(int64_t value) { return Integer(value); }
  JsonWriter& Value(std::floating_point auto value) { return Number(value); }
  JsonWriter& Value(std::string_view value) { return String(value); }
  JsonWriter& Value(absl::Span<const int64_t> values) { return Integers(values); }
  JsonWriter& Value(absl::Span<const int> values) { return Integers(values); }
  JsonWriter& Value(const std::vector<std::string>& values) { return Strings(values); }
  JsonWriter& Begin(char opener, char closer, Style style);
  JsonWriter& Literal(std::string_view text);
  void NewLine();
  void Flush();

  std::ostream* out_ = nullptr;
  std::string text_;
  std::vector<Scope> scopes_;
  bool after_key_ = false;
};

}  // namespace dtensor

#pragma GCC visibility pop
