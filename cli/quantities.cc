#include "dtensor/cli/quantities.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::cli {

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

absl::StatusOr<double> ParseRate(std::string_view text) {
  std::string_view amount = absl::StripAsciiWhitespace(text);
  if (!absl::ConsumeSuffix(&amount, "/s")) absl::ConsumeSuffix(&amount, "ps");
  absl::ConsumeSuffix(&amount, "it");
  const absl::StatusOr<int64_t> count = ParseBytes(amount);
  if (!count.ok() || *count == 0) {
    return Invalid("can't read ", Quoted(text), " as a rate; write it like 25GB/s or 200Gb/s");
  }
  return static_cast<double>(*count) / (amount.ends_with('b') ? 8 : 1);
}

}  // namespace dtensor::cli
