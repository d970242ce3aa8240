#include <ostream>

#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/checkpoint_text.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"

namespace dtensor::cli {
namespace {

// In the order of TensorDifference::Kind.
constexpr std::string_view kKindNames[] = {"only_in_first", "only_in_second", "shape", "dtype",
                                           "values"};

void WriteDifferences(const std::vector<TensorDifference>& differences, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem).Field("equal", differences.empty());
  json.Key("differences").BeginList(JsonWriter::kLinePerItem);
  for (const TensorDifference& one : differences) {
    json.BeginObject()
        .Field("name", one.name)
        .Field("kind", kKindNames[static_cast<int>(one.kind)]);
    json.Field("detail", one.detail);
    if (one.kind == TensorDifference::Kind::kValues) {
      json.Field("count", one.count)
          .Field("first_index", one.first_index)
          .Field("largest", one.largest);
    }
    json.End();
  }
  json.End().End().Finish();
}

absl::StatusOr<std::vector<TensorDifference>> Compare(const Arguments& arguments,
                                                      const Streams& streams,
                                                      std::string& summary) {
  ProgressBar bar(streams.err, streams.err_is_terminal);
  DT_ASSIGN_OR_RETURN(const StreamingOptions options, ReadStreamingOptions(arguments, bar));
  // --from is for whichever is bare rank files.
  OpenOptions opening = ReadOpenOptions(arguments);
  opening.from_only_if_needed = true;
  DT_ASSIGN_OR_RETURN(const Checkpoint first, Checkpoint::Open(arguments.paths[0], opening));
  DT_ASSIGN_OR_RETURN(const Checkpoint second, Checkpoint::Open(arguments.paths[1], opening));
  if (arguments.from && first.format() != "rank-files" && second.format() != "rank-files") {
    PrintWarning("--from is not used, since neither checkpoint is bare rank files", streams.err);
  }
  PrintWarnings(first, streams.err);
  PrintWarnings(second, streams.err);
  summary = Summarise(first);
  const int64_t others =
      std::max(std::ssize(first.OtherEntries()), std::ssize(second.OtherEntries()));
  if (others > 0) {
    absl::StrAppend(&summary,
                    ComparesOtherEntries(first, second) ? ", and " : "; one format can't hold the ",
                    Counted(others, "other entry", "other entries"));
  }
  return Diff(first, second, options);
}

}  // namespace

absl::StatusOr<int> DiffCommand(const Arguments& arguments, const Streams& streams) {
  std::string summary;
  const absl::StatusOr<std::vector<TensorDifference>> differences =
      Compare(arguments, streams, summary);
  DT_RETURN_IF_ERROR(DamageIsBadInput(differences.status()));
  if (arguments.json) {
    WriteDifferences(*differences, streams.out);
  } else if (differences->empty()) {
    PrintLine("equal", "bit for bit: " + summary, streams.out);
  } else {
    std::vector<std::vector<std::string>> rows;
    for (const TensorDifference& one : *differences)
      rows.push_back({Escaped(one.name), one.detail});
    PrintLine("different", Counted(std::ssize(rows), "entry", "entries"), streams.out);
    PrintTable(rows, streams.out);
  }
  return differences->empty() ? 0 : 1;
}

}  // namespace dtensor::cli
