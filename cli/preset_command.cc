#include <ostream>

#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/commands.h"
#include "dtensor/models/presets.h"

namespace dtensor::cli {

absl::Status PresetCommand(const Arguments& arguments, const Streams& streams) {
  if (!arguments.paths[0].empty()) {
    const Preset* preset = FindPreset(arguments.paths[0]);
    if (preset == nullptr) {
      return Invalid("unknown preset ", Quoted(arguments.paths[0]), "; use ", ListPresets(true),
                     ", ", ListPresets(false));
    }
    streams.out << preset->text;
    return absl::OkStatus();
  }
  std::vector<std::vector<std::string>> rows;
  for (const bool layouts : {true, false}) {
    for (const Preset& preset : AllPresets()) {
      if (preset.is_layout() != layouts) continue;
      rows.push_back({std::string(preset.name), layouts ? "layout" : "transform", preset.About()});
    }
  }
  if (!arguments.json) {
    PrintTable(rows, streams.out);
    return absl::OkStatus();
  }
  JsonWriter json(streams.out);
  json.BeginObject().Key("presets").BeginList(JsonWriter::kLinePerItem);
  for (const auto& row : rows) {
    json.BeginObject().Field("name", row[0]).Field("kind", row[1]).Field("about", row[2]).End();
  }
  json.End().End().Finish();
  return absl::OkStatus();
}

}  // namespace dtensor::cli
