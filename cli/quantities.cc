#include "dtensor/cli/quantities.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {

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
