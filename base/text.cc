#include "dtensor/base/text.h"

#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"

namespace dtensor {
namespace {

// The length of the printable character at the start of `text`, or 0 if there is none.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  uint32_t code = lead & (0x7fu >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  constexpr uint32_t kFirstOfLength[] = {0, 0, 0xa0, 0x800, 0x10000};  // 0x80-0x9f are controls.
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kFirstOfLength[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string Escaped(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) absl::StrAppendFormat(&escaped, "\\x%02x", text[0] & 0xff);
    escaped.append(text.substr(0, length));
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return escaped;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 300;
  return absl::StrCat("'", Escaped(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...'" : "'");
}

std::string Counted(int64_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return absl::StrCat("1 ", singular);
  return plural.empty() ? absl::StrCat(count, " ", singular, "s")
                        : absl::StrCat(count, " ", plural);
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  const char* prefix = "KMGTPE";
  double value = static_cast<double>(bytes) / 1024;
  while (value >= 1024) {
    value /= 1024;
    ++prefix;
  }
  return absl::StrFormat("%.4g %ciB", value, *prefix);
}

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  std::string_view unit = absl::StripAsciiWhitespace(std::string_view(lower).substr(digits));
  double value = 0;
  bool readable = absl::SimpleAtod(lower.substr(0, digits), &value);
  const size_t power =
      unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit[0]);
  if (power != std::string_view::npos) {
    unit.remove_prefix(1);
    value *= std::pow(unit == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
    if (unit == "ib" || unit == "i") unit = "";
  }
  readable = readable && (unit.empty() || unit == "b");
  if (!readable) return Invalid("can't read ", Quoted(text), " as a size; write it like 256MiB");
  if (value >= 0x1p63) return Invalid("the size ", Quoted(text), " overflows; use a smaller one");
  return static_cast<int64_t>(value);
}

std::string FormatSeconds(double seconds) {
  for (const auto& [unit, scale] : {std::pair{"ns", 1e9}, {"us", 1e6}, {"ms", 1e3}}) {
    if (seconds * scale < 999.5) return absl::StrFormat("%.3g %s", seconds * scale, unit);
  }
  return seconds < 999.5 ? absl::StrFormat("%.3g s", seconds) : absl::StrFormat("%.0f s", seconds);
}

absl::StatusOr<int64_t> ParseInteger(std::string_view text, std::string_view what) {
  text = absl::StripAsciiWhitespace(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc::result_out_of_range) {
    return Invalid(what, " ", Quoted(text), " overflows 64 bits; use a smaller one");
  }
  if (error != std::errc() || end != text.end()) {
    return Invalid(what, " must be a whole number, not ", Quoted(text));
  }
  return value;
}

absl::StatusOr<double> ParseSeconds(std::string_view text) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"ns", 1e-9}, {"us", 1e-6}, {"µs", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"min", 60}, {"", 1}};
  for (const auto& [unit, scale] : kUnits) {
    std::string_view number = absl::StripAsciiWhitespace(text);
    double value = 0;
    if (absl::ConsumeSuffix(&number, unit) && absl::SimpleAtod(number, &value) && value >= 0 &&
        value * scale < 1e9) {
      return value * scale;
    }
  }
  return Invalid("can't read ", Quoted(text), " as a time; write it like 10us or 30s");
}

absl::StatusOr<std::chrono::milliseconds> ParseTimeout(std::string_view text) {
  DT_ASSIGN_OR_RETURN(const double seconds, ParseSeconds(text));
  if (seconds == 0) return Invalid("the timeout is 0; give the ranks some time, like 30s");
  return std::chrono::milliseconds(static_cast<int64_t>(std::ceil(seconds * 1000)));
}

}  // namespace dtensor
