#include "dtensor/base/internal/json_reader.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dtensor/base/internal/paths.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

using nlohmann::json;

constexpr const char* kByteOrderMark = "\xef\xbb\xbf";
constexpr size_t kDeepestNesting = 64;
// Every value keeps its path, so a long key must not be repeated in each.
constexpr size_t kLongestPath = 300;
constexpr size_t kLargestDocument = size_t{1} << 30;

// Finds what is wrong with a document without building it.
class Checker final : public json::json_sax_t {
 public:
  explicit Checker(bool allow_repeated_keys) : allow_repeated_keys_(allow_repeated_keys) {}

  const absl::Status& status() const { return status_; }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(json::binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return Enter(); }
  bool start_array(size_t /*size*/) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool key(std::string& name) override {
    if (allow_repeated_keys_ || keys_.back().insert(name).second) return true;
    return Stop(Invalid("the key ", Quoted(name), " is repeated in one JSON object; keep one"));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);  // The library's own error number.
    return Stop(Invalid("not valid JSON: ", Escaped(message.substr(0, 300))));
  }

 private:
  bool Enter() {
    keys_.emplace_back();
    return keys_.size() <= kDeepestNesting ||
           Stop(Invalid("the JSON nests deeper than ", kDeepestNesting, " levels"));
  }
  bool Leave() {
    keys_.pop_back();
    return true;
  }
  bool Stop(absl::Status status) {
    status_ = std::move(status);
    return false;
  }

  const bool allow_repeated_keys_;
  std::vector<std::set<std::string>> keys_;
  absl::Status status_;
};

absl::StatusOr<std::shared_ptr<const json>> ParseDocument(std::string_view text, bool by_hand) {
  // The library would take a NUL for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    return Invalid("not valid JSON: it holds a NUL byte");
  }
  Checker checker(/*allow_repeated_keys=*/!by_hand);
  if (!json::sax_parse(text, &checker, json::input_format_t::json, /*strict=*/true,
                       /*ignore_comments=*/by_hand)) {
    return checker.status();
  }
  return std::make_shared<const json>(
      json::parse(text, nullptr, /*allow_exceptions=*/false, by_hand));
}

bool IsUtf16(std::string_view text) {
  return text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
}

absl::StatusOr<std::string> FromUtf16(std::string text) {
  std::string utf8(text.size() / 2 * 3, '\0');
  char *from = text.data(), *to = utf8.data();
  // An odd byte at the end is a line end that another tool has added.
  size_t unread = text.size() / 2 * 2, room = utf8.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1)
    return Invalid("this host can't read UTF-16; save it as UTF-8");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0)
    return Invalid("byte ", from - text.data(), " is not valid UTF-16; save it as UTF-8");
  utf8.resize(utf8.size() - room);
  return utf8;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replaced = diagonal + (absl::ascii_tolower(letter) == b[j] ? 0 : 1);
      diagonal = std::exchange(row[j + 1], std::min({replaced, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

absl::Status TooLarge(const std::string& path) {
  return Invalid(Quoted(path), " is over ", FormatBytes(kLargestDocument),
                 ", too large for a JSON document; check the path");
}

// It may be a pipe or a device, which has no size.
absl::StatusOr<std::string> ReadUpToNul(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  const auto failure = [&] {
    return Invalid("can't read ", Quoted(path), ": ", std::strerror(errno), "; check the path");
  };
  if (file == nullptr) return failure();
  std::string text;
  for (char block[1 << 14]; std::feof(file.get()) == 0;) {
    const std::string_view part(block, std::fread(block, 1, sizeof(block), file.get()));
    if (std::ferror(file.get()) != 0) return failure();
    text += part;
    if (text.size() > kLargestDocument) return TooLarge(path);
    if (!IsUtf16(text) && absl::StrContains(part, '\0')) break;
  }
  return text;
}

absl::StatusOr<std::string> ReadObject(PathScope& scope, const std::string& url) {
  DT_ASSIGN_OR_RETURN(const s3::Object object, scope.Find(url));
  if (object.is_folder) return Invalid(Quoted(url), " is a folder; name a file");
  std::string text(object.size, '\0');
  DT_RETURN_IF_ERROR(scope.Note(s3::Get(object, 0, absl::MakeSpan(text))));
  return text;
}

}  // namespace

bool LooksLikeJson(std::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return IsUtf16(text) ||
         std::ranges::any_of(std::array{"{", "[", "//", "/*", kByteOrderMark},
                             [&](const char* start) { return text.starts_with(start); });
}

absl::StatusOr<std::string> ReadDocumentFile(const std::string& path) {
  PathScope scope;
  if (SizeOfFile(path) > static_cast<int64_t>(kLargestDocument)) return TooLarge(path);
  DT_ASSIGN_OR_RETURN(std::string text,
                      s3::IsUrl(path) ? ReadObject(scope, path) : ReadUpToNul(path));
  PathScope::NoteVersion(text);
  if (IsUtf16(text)) return WithContext(FromUtf16(std::move(text)), Quoted(path));
  if (absl::StrContains(text, '\0'))
    return Invalid(Quoted(path), " holds a NUL byte, so it is not a text file; check the path");
  return std::string(absl::StripPrefix(text, kByteOrderMark));
}

absl::StatusOr<JsonValue> JsonValue::Parse(std::string_view text) {
  if (IsUtf16(text)) {
    DT_ASSIGN_OR_RETURN(const std::string utf8, FromUtf16(std::string(text)));
    return Parse(utf8);
  }
  DT_ASSIGN_OR_RETURN(auto document, ParseDocument(text, /*by_hand=*/true));
  return JsonValue(std::move(document), "");
}

absl::StatusOr<JsonValue> JsonValue::ParseMachineWritten(std::string_view text) {
  DT_ASSIGN_OR_RETURN(auto document, ParseDocument(text, /*by_hand=*/false));
  return JsonValue(std::move(document), "");
}

bool JsonValue::is_null() const { return value_ != nullptr && value_->is_null(); }
bool JsonValue::is_string() const { return value_ != nullptr && value_->is_string(); }
bool JsonValue::is_list() const { return value_ != nullptr && value_->is_array(); }
bool JsonValue::is_object() const { return value_ != nullptr && value_->is_object(); }

absl::StatusOr<bool> JsonValue::AsBool() const {
  if (value_ == nullptr || !value_->is_boolean()) return Expected("true or false");
  return value_->get<bool>();
}

absl::StatusOr<int64_t> JsonValue::AsInteger() const {
  if (value_ == nullptr || !value_->is_number()) return Expected("a whole number");
  const auto real = value_->get<double>();
  if (value_->is_number_unsigned() ? value_->get<uint64_t>() >> 63 != 0 : std::abs(real) > 0x1p63) {
    return Fail(value_->dump() + " overflows 64 bits; use a smaller number");
  }
  // Scripts often write 4.0 for 4. Past 2^53 such a number may have lost digits.
  if (value_->is_number_float() && (real != std::trunc(real) || std::abs(real) > 0x1p53)) {
    return Expected("a whole number");
  }
  return value_->get<int64_t>();
}

absl::StatusOr<int> JsonValue::AsInt() const {
  DT_ASSIGN_OR_RETURN(const int64_t value, AsInteger());
  if (value != static_cast<int>(value)) {
    return Fail(absl::StrCat(value, " is out of range; use a smaller number"));
  }
  return static_cast<int>(value);
}

absl::StatusOr<double> JsonValue::AsNumber() const {
  if (value_ == nullptr || !value_->is_number()) return Expected("a number");
  return value_->get<double>();
}

absl::StatusOr<std::string> JsonValue::AsString() const {
  if (!is_string()) return Expected("a string");
  return value_->get<std::string>();
}

absl::StatusOr<std::vector<JsonValue>> JsonValue::AsList() const {
  if (!is_list()) return Expected("a list");
  std::vector<JsonValue> items;
  items.reserve(value_->size());
  for (const json& item : *value_) {
    items.push_back(JsonValue({value_, &item}, absl::StrCat(path_, "[", items.size(), "]")));
  }
  return items;
}

absl::StatusOr<std::vector<std::pair<std::string, JsonValue>>> JsonValue::AsObject() const {
  if (!is_object()) return Expected("an object");
  std::vector<std::pair<std::string, JsonValue>> entries;
  for (const auto& [key, value] : value_->get_ref<const json::object_t&>()) {
    entries.emplace_back(key, Child(&value, key));
  }
  return entries;
}

std::optional<JsonValue> JsonValue::Find(std::string_view key) const {
  if (!is_object()) return std::nullopt;
  const auto found = value_->find(key);
  if (found == value_->end()) return std::nullopt;
  return Child(&*found, key);
}

JsonValue JsonValue::operator[](std::string_view key) const {
  std::optional<JsonValue> found = Find(key);
  return found ? *std::move(found) : Child(nullptr, key);
}

absl::Status JsonValue::CheckKeys(absl::Span<const std::string_view> known) const {
  if (!is_object()) return Expected("an object");
  for (const auto& entry : value_->get_ref<const json::object_t&>()) {
    const std::string_view key = entry.first;
    if (std::ranges::find(known, key) != known.end()) continue;
    const std::string_view nearest = std::ranges::min(
        known, {}, [&](std::string_view name) { return EditDistance(key.substr(0, 64), name); });
    return Child(nullptr, key)
        .Fail(absl::StrCat("unknown key ", Quoted(key), "; did you mean '", nearest, "'?"));
  }
  return absl::OkStatus();
}

absl::Status JsonValue::CheckVersion(int newest) const {
  const std::optional<JsonValue> stated = Find("version");
  if (!stated) return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(const int64_t version, stated->AsInteger());
  if (version < 1) {
    return stated->Fail(absl::StrCat("there is no version ", version, "; use ", newest));
  }
  if (version <= newest) return absl::OkStatus();
  return Fail(absl::StrCat("version ", version,
                           " is newer than this dtensor, which reads up to version ", newest,
                           "; upgrade dtensor"));
}

std::string JsonValue::ToText() const { return value_ != nullptr ? value_->dump() : "null"; }

absl::Status JsonValue::Fail(std::string_view message) const {
  return path_.empty() ? Invalid(message) : Invalid(Escaped(path_), ": ", message);
}

JsonValue JsonValue::Child(const json* value, std::string_view key) const {
  return JsonValue({value_, value},
                   absl::StrCat(path_, path_.empty() ? "" : ".", key.substr(0, kLongestPath))
                       .substr(0, kLongestPath));
}

absl::Status JsonValue::Expected(std::string_view kind) const {
  if (value_ == nullptr) return Fail(absl::StrCat("this key is missing; add it, with ", kind));
  const std::string found = is_list()     ? "a list"
                            : is_object() ? "an object"
                            : is_string() ? "the string " + Quoted(value_->get<std::string>())
                                          : value_->dump();
  return Fail(absl::StrCat("found ", found, "; write ", kind));
}

std::string JsonQuoted(std::string_view text) {
  const auto dump = [&](bool as_ascii) {
    return json(text).dump(-1, ' ', as_ascii, json::error_handler_t::replace);
  };
  std::string quoted = dump(false);
  // JSON lets some control characters stand as they are, and a terminal would obey them.
  const bool is_plain =
      std::ranges::all_of(quoted, absl::ascii_isprint) || Escaped(quoted) == quoted;
  return is_plain ? quoted : dump(true);
}

}  // namespace dtensor
