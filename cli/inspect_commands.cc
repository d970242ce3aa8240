// The commands that only look: inspect, verify, diff and preset.

#include <ostream>

#include "dtensor/checkpoint/checkpoint.h"
#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/checkpoint/formats/readers.h"
#include "dtensor/checkpoint/models/presets.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/placement/layout_json.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::cli {
namespace {

// In the order of TensorDifference::Kind.
constexpr std::string_view kKindNames[] = {"only_in_first", "only_in_second", "shape", "dtype",
                                           "values"};

int64_t BytesOf(const Checkpoint::Entry& entry) {
  return NumElements(entry.shape) * SizeOf(entry.dtype);
}

int64_t BytesOf(const Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const Checkpoint::Entry& entry : checkpoint.entries()) {
    if (__builtin_add_overflow(bytes, BytesOf(entry), &bytes))
      return std::numeric_limits<int64_t>::max();
  }
  return bytes;
}

std::string Summarise(const Checkpoint& checkpoint) {
  return absl::StrCat(Counted(std::ssize(checkpoint.entries()), "tensor"), ", ",
                      FormatBytes(BytesOf(checkpoint)));
}

void PrintWarnings(const Checkpoint& checkpoint, std::ostream& err) {
  for (const std::string& warning : checkpoint.warnings()) PrintWarning(warning, err);
}

void WriteListing(const Checkpoint& checkpoint, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem).Key("format").String(checkpoint.format());
  json.Key("bytes")
      .Integer(BytesOf(checkpoint))
      .Key("transforms")
      .Verbatim(checkpoint.transforms());
  json.Key("other_entries").Strings(checkpoint.OtherEntries());
  json.Key("tensors").BeginList(JsonWriter::kLinePerItem);
  for (const Checkpoint::Entry& entry : checkpoint.entries()) {
    json.BeginObject().Key("name").String(entry.name).Key("shape").Integers(entry.shape);
    json.Key("dtype").String(entry.stored_type).Key("chunks").Integer(entry.chunks);
    if (entry.layout) WriteLayout(*entry.layout, json.Key("layout"));
    if (!entry.problem.ok()) json.Key("problem").String(entry.problem.message());
    json.End();
  }
  json.End().End().Finish();
}

void WriteDifferences(const std::vector<TensorDifference>& differences, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem).Key("equal").Bool(differences.empty());
  json.Key("differences").BeginList(JsonWriter::kLinePerItem);
  for (const TensorDifference& one : differences) {
    json.BeginObject().Key("name").String(one.name).Key("kind").String(
        kKindNames[static_cast<int>(one.kind)]);
    json.Key("detail").String(one.detail);
    if (one.kind == TensorDifference::Kind::kValues) {
      json.Key("count")
          .Integer(one.count)
          .Key("first_index")
          .Integers(one.first_index)
          .Key("largest")
          .Number(one.largest);
    }
    json.End();
  }
  json.End().End().Finish();
}

// --from is for whichever is bare rank files.
absl::StatusOr<Checkpoint> OpenEither(const std::string& path, const Arguments& arguments) {
  DT_ASSIGN_OR_RETURN(checkpoint::Contents contents,
                      checkpoint::OpenContents(path, {ReadOpenOptions(arguments)}));
  return Checkpoint(std::move(contents));
}

absl::StatusOr<std::vector<TensorDifference>> Compare(const Arguments& arguments,
                                                      const Streams& streams,
                                                      std::string& summary) {
  ProgressBar bar(streams.err, streams.err_is_terminal);
  DT_ASSIGN_OR_RETURN(const StreamingOptions options, ReadStreamingOptions(arguments, bar));
  DT_ASSIGN_OR_RETURN(const Checkpoint first, OpenEither(arguments.paths[0], arguments));
  DT_ASSIGN_OR_RETURN(const Checkpoint second, OpenEither(arguments.paths[1], arguments));
  if (arguments.from && first.format() != checkpoint::kBareRanksFormat &&
      second.format() != checkpoint::kBareRanksFormat) {
    PrintWarning("--from is not used, since neither checkpoint is bare rank files", streams.err);
  }
  PrintWarnings(first, streams.err);
  PrintWarnings(second, streams.err);
  summary = Summarise(first);
  if (!first.OtherEntries().empty() || !second.OtherEntries().empty()) {
    summary += "; entries that are not tensors were not compared";
  }
  return Diff(first, second, options);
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
                    FormatBytes(BytesOf(entry)),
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

absl::Status VerifyCommand(const Arguments& arguments, const Streams& streams) {
  ProgressBar bar(streams.err, streams.err_is_terminal);
  DT_ASSIGN_OR_RETURN(const StreamingOptions options, ReadStreamingOptions(arguments, bar));
  const absl::StatusOr<Checkpoint> checkpoint =
      Checkpoint::Open(arguments.paths[0], ReadOpenOptions(arguments));
  if (checkpoint.ok()) PrintWarnings(*checkpoint, streams.err);
  absl::Status status = checkpoint.ok() ? checkpoint->Verify(options) : checkpoint.status();
  bar.Clear();
  if (arguments.json && !absl::IsInvalidArgument(status)) {
    JsonWriter json(streams.out);
    json.BeginObject().Key("verified").Bool(status.ok());
    if (status.ok()) {
      json.Key("format")
          .String(checkpoint->format())
          .Key("tensors")
          .Integer(std::ssize(checkpoint->entries()));
      json.Key("bytes")
          .Integer(BytesOf(*checkpoint))
          .Key("has_checksums")
          .Bool(checkpoint->HasChecksums());
    } else {
      json.Key("error").String(status.message());
    }
    json.End().Finish();
  } else if (status.ok()) {
    PrintLine("verified",
              absl::StrCat("yes: ", Summarise(*checkpoint), " (", checkpoint->format(), ")"),
              streams.out);
    PrintLine("checksums",
              checkpoint->HasChecksums()
                  ? "all match"
                  : "none are stored, so changed values would not be noticed",
              streams.out);
  }
  return status;
}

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
    PrintLine("different", Counted(std::ssize(rows), "tensor"), streams.out);
    PrintTable(rows, streams.out);
  }
  return differences->empty() ? 0 : 1;
}

absl::Status PresetCommand(const Arguments& arguments, const Streams& streams) {
  if (!arguments.paths[0].empty()) {
    const checkpoint::Preset* preset = checkpoint::FindPreset(arguments.paths[0]);
    if (preset == nullptr) {
      return Invalid("unknown preset ", Quoted(arguments.paths[0]), "; use ",
                     checkpoint::ListPresets(true), ", ", checkpoint::ListPresets(false));
    }
    streams.out << preset->text;
    return absl::OkStatus();
  }
  std::vector<std::vector<std::string>> rows;
  for (const bool layouts : {true, false}) {
    for (const checkpoint::Preset& preset : checkpoint::AllPresets()) {
      if (preset.is_layout() != layouts) continue;
      rows.push_back({std::string(preset.name), layouts ? "layout" : "transform",
                      *(*JsonValue::Parse(preset.text))["about"].AsString()});
    }
  }
  if (!arguments.json) {
    PrintTable(rows, streams.out);
    return absl::OkStatus();
  }
  JsonWriter json(streams.out);
  json.BeginObject().Key("presets").BeginList(JsonWriter::kLinePerItem);
  for (const auto& row : rows) {
    json.BeginObject()
        .Key("name")
        .String(row[0])
        .Key("kind")
        .String(row[1])
        .Key("about")
        .String(row[2])
        .End();
  }
  json.End().End().Finish();
  return absl::OkStatus();
}

}  // namespace dtensor::cli
