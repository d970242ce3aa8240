#include "dtensor/placement/placement.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/tensor/shape.h"

namespace dtensor {
namespace {

// `name` and `argument` are in lower case, without spaces or quotes.
absl::StatusOr<Placement> MakePlacement(std::string_view name, std::string_view argument) {
  if (name == "s" || name == "shard") {
    absl::ConsumePrefix(&argument, "dim=");
    DT_ASSIGN_OR_RETURN(const int64_t dim, ParseInteger(argument, "a shard's dim"));
    if (dim < -kMaxDims || dim >= kMaxDims) {
      return Invalid("dim ", dim, " is out of range: a tensor has at most ", kMaxDims, " dims");
    }
    return Shard{static_cast<int>(dim)};
  }
  if (name == "p" || name == "partial") {
    absl::ConsumePrefix(&argument, "reduce_op=");
    if (argument.empty()) return Partial{};
    DT_ASSIGN_OR_RETURN(const Reduction reduction, ParseReduction(argument));
    return Partial{reduction};
  }
  if (name != "r" && name != "replicate") return Invalid(Quoted(name), " is not a placement");
  if (!argument.empty()) return Invalid("R takes no argument");
  return Replicate{};
}

// Reads one placement from the start of `rest`, and the comma after it.
absl::StatusOr<Placement> ConsumePlacement(std::string_view& rest) {
  const std::string_view name = rest.substr(0, rest.find_first_of("(,"));
  rest.remove_prefix(name.size());
  std::string_view argument;
  if (absl::ConsumePrefix(&rest, "(")) {
    argument = rest.substr(0, rest.find(')'));
    rest.remove_prefix(argument.size());
    if (!absl::ConsumePrefix(&rest, ")")) return Invalid("a ) is missing");
  }
  if (!absl::ConsumePrefix(&rest, ",") && !rest.empty()) {
    return Invalid("a comma is missing before ", Quoted(rest));
  }
  return MakePlacement(name, argument);
}

}  // namespace

std::string ToString(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    if (shard->is_plain()) return absl::StrCat("S(", shard->dim, ")");
    JsonWriter json;
    WritePlacement(placement, json);
    return json.text();
  }
  const auto* partial = std::get_if<Partial>(&placement);
  if (partial == nullptr) return "R";
  return *partial == Partial{} ? "P" : absl::StrCat("P(", ToString(partial->reduction), ")");
}

absl::StatusOr<std::vector<Placement>> ParsePlacements(std::string_view text) {
  std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  // A space may stand anywhere but inside a word or a number, where dropping it would join two.
  for (size_t at = 0; at < plain.size();) {
    const bool joins =
        at > 0 && absl::ascii_isalnum(plain[at - 1]) && absl::ascii_isalnum(plain[at + 1]);
    if ((absl::ascii_isspace(plain[at]) && !joins) || plain[at] == '\'' || plain[at] == '"') {
      plain.erase(at, 1);
    } else {
      ++at;
    }
  }
  std::string_view rest = plain;
  if ((rest.starts_with('(') && rest.ends_with(')')) ||
      (rest.starts_with('[') && rest.ends_with(']'))) {
    rest = rest.substr(1, rest.size() - 2);
  }
  std::vector<Placement> placements;
  while (!rest.empty()) {
    absl::StatusOr<Placement> placement = ConsumePlacement(rest);
    if (!placement.ok()) {
      return Invalid("can't read placements ", Quoted(text),
                     " (write them like S(0),R,P(max)): ", placement.status().message());
    }
    placements.push_back(*std::move(placement));
  }
  return placements;
}

}  // namespace dtensor
