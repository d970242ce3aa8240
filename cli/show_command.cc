#include <algorithm>
#include <map>
#include <ostream>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/files.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/cli/commands.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/svg_pictures.h"
#include "dtensor/cli/terminal_picture.h"
#include "dtensor/cli/workload.h"
#include "dtensor/placement/layout_writer.h"

namespace dtensor::cli {
namespace {

void PrintRanks(const BoundLayout& bound, std::ostream& out) {
  constexpr size_t kMostListed = 64;
  const Layout& layout = bound.layout();
  std::vector<int> ranks = layout.ranks();
  std::ranges::sort(ranks);
  const size_t unlisted = ranks.size() - std::min(ranks.size(), kMostListed);
  ranks.resize(ranks.size() - unlisted);

  std::vector<std::vector<std::string>> rows = {{"rank", "at", "local shape", "holds"}};
  if (layout.mesh_spec() != nullptr) rows[0][1] = absl::StrJoin(layout.mesh().names(), ",");
  for (const int rank : ranks) {
    std::string holds =
        absl::StrJoin(bound.Pieces(rank), " ",
                      [](std::string* text, const Piece& piece) { *text += piece.box.ToString(); });
    if (layout.reduction() && !holds.empty()) {
      absl::StrAppend(&holds, ", addend ", layout.AddendOf(rank));
    }
    rows.push_back({absl::StrCat(rank), absl::StrJoin(*layout.mesh().CoordinatesOf(rank), ","),
                    ShapeToString(bound.LocalShape(rank)), holds.empty() ? "nothing" : holds});
  }
  const size_t digits = std::max(rows.front()[0].size(), rows.back()[0].size());
  for (auto& row : rows) row[0].insert(0, digits - row[0].size(), ' ');
  PrintTable(rows, out);
  if (unlisted > 0) {
    out << "  and " << Counted(static_cast<int64_t>(unlisted), "more rank")
        << "; --json lists them all\n";
  }
}

void WriteJson(const std::vector<TensorDescription>& tensors,
               const std::vector<BoundLayout>& layouts, bool is_state_dict, std::ostream& out) {
  JsonWriter json(out);
  json.BeginObject(JsonWriter::kLinePerItem);
  // With one tensor, from wherever, its ranks are at the top.
  if (layouts.size() == 1) WritePieces(layouts.front(), json.Key("ranks"));
  if (is_state_dict) {
    json.Key("tensors").BeginList(JsonWriter::kLinePerItem);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const TensorDescription& entry = tensors[i];
      json.BeginObject()
          .Field("name", entry.name)
          .Field("shape", entry.shape)
          .Field("dtype", ToString(entry.dtype));
      WriteLayout(layouts[i].layout(), json.Key("layout"));
      WritePieces(layouts[i], json.Key("ranks"));
      json.End();
    }
    json.End();
  }
  json.End().Finish();
}

// One for each kind of tensor, in order of first appearance.
std::vector<TitledLayout> GroupEqualLayouts(const std::vector<TensorDescription>& tensors,
                                            const std::vector<BoundLayout>& layouts) {
  std::map<std::pair<uint64_t, DType>, std::vector<size_t>> equal;
  for (size_t i = 0; i < tensors.size(); ++i) {
    equal[{layouts[i].hash(), tensors[i].dtype}].push_back(i);
  }
  std::vector<TitledLayout> kinds;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorDescription& entry = tensors[i];
    const std::vector<size_t>& group = equal[{layouts[i].hash(), entry.dtype}];
    if (group.front() == i) {
      kinds.push_back(
          {DescribeTensors(entry.name, std::ssize(group), entry.shape, entry.dtype), layouts[i]});
    }
  }
  return kinds;
}

}  // namespace

absl::Status ShowCommand(const Arguments& arguments, const Streams& streams) {
  DT_ASSIGN_OR_RETURN(TensorList list, ReadTensors(arguments));
  DT_RETURN_IF_ERROR(list.Transform(arguments.transforms));
  DT_ASSIGN_OR_RETURN(const std::vector<BoundLayout> layouts,
                      list.LayOut(arguments.layout, "the layout"));
  const std::vector<TensorDescription> tensors = list.Tensors();
  const std::vector<TitledLayout> kinds = GroupEqualLayouts(tensors, layouts);
  if (arguments.svg)
    DT_RETURN_IF_ERROR(WithContext(WriteFile(*arguments.svg, LayoutsAsSvg(kinds)), "--svg"));

  if (arguments.json) {
    PrintNotes(list.warnings(), streams.err);
    WriteJson(tensors, layouts, arguments.tensors.has_value(), streams.out);
    return absl::OkStatus();
  }
  for (const auto& [title, layout] : kinds) {
    streams.out << (&title == &kinds.front().title ? "" : "\n") << title << ", on "
                << Abridged(layout.layout().ToString()) << "\n\n";
    DrawInTerminal(layout, streams.colour, streams.out);
    PrintRanks(layout, streams.out);
  }
  PrintNotes(list.warnings(), streams.out);
  return absl::OkStatus();
}

}  // namespace dtensor::cli
