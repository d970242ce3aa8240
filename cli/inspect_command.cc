#include <ostream>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/checkpoint_text.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/placement/layout_writer.h"

namespace dtensor::cli {
namespace {

void WriteListing(const Checkpoint& checkpoint, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem).Field("format", checkpoint.format());
  json.Field("bytes", BytesOf(checkpoint)).Key("transforms").Verbatim(checkpoint.transforms());
  json.Field("other_entries", checkpoint.OtherEntries());
  json.Key("tensors").BeginList(JsonWriter::kLinePerItem);
  for (const Checkpoint::Entry& entry : checkpoint.entries()) {
    json.BeginObject().Field("name", entry.name).Field("shape", entry.shape);
    json.Field("dtype", entry.stored_type).Field("chunks", entry.chunks);
    if (entry.layout) WriteLayout(*entry.layout, json.Key("layout"));
    if (!entry.problem.ok()) json.Field("problem", entry.problem.message());
    json.End();
  }
  json.End().End().Finish();
}

}  // namespace

absl::Status InspectCommand(const Arguments& arguments, const Streams& streams) {
  const absl::StatusOr<Checkpoint> checkpoint =
      Checkpoint::Open(arguments.paths[0], ReadOpenOptions(arguments));
  DT_RETURN_IF_ERROR(DamageIsBadInput(checkpoint.status()));
  PrintWarnings(*checkpoint, streams.err);
  if (arguments.json) {
    WriteListing(*checkpoint, streams.out);
    return absl::OkStatus();
  }
  std::vector<std::vector<std::string>> rows;
  for (const Checkpoint::Entry& entry : checkpoint->entries()) {
    rows.push_back({Escaped(entry.name),
                    absl::StrCat(entry.stored_type, "[", ShapeToString(entry.shape), "]"),
                    FormatBytes(entry.bytes),
                    entry.problem.ok() ? DescribeStorage(entry.layout, entry.chunks)
                                       : Escaped(entry.problem.message())});
  }
  for (const std::string& name : checkpoint->OtherEntries())
    rows.push_back({Escaped(name), "not a tensor"});
  streams.out << Escaped(arguments.paths[0]) << " (" << checkpoint->format()
              << "): " << Summarise(*checkpoint) << "\n\n";
  PrintTable(rows, streams.out);
  if (!checkpoint->transforms().empty()) streams.out << '\n';
  for (const std::string& step : checkpoint->transforms())
    PrintLine("transform", Escaped(step), streams.out);
  return absl::OkStatus();
}

}  // namespace dtensor::cli
