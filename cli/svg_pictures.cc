#include "dtensor/cli/svg_pictures.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/plan_text.h"
#include "dtensor/cli/plane.h"
#include "dtensor/cli/svg_canvas.h"

namespace dtensor::cli {
namespace {

using Anchor = SvgCanvas::Anchor;

constexpr double kPanel = 200;  // The side of a layout, and of a traffic matrix.
constexpr double kGutter = 60;  // Left of a panel, for its scale.
constexpr double kColumn = kGutter + kPanel + 50;
constexpr double kLine = 18;
constexpr std::string_view kMuted = "#616e7c";
// A picture lists every transfer, and no eye could follow more.
constexpr int kMostRanksDrawn = 1024;
constexpr int kMostMatrixRows = 32;

std::string_view ColourOf(int rank) {
  constexpr std::string_view kColours[] = {"#a6cee3", "#fdd49e", "#b2df8a", "#fbb4c4",
                                           "#cab2d6", "#fff3a3", "#a8e6dd", "#f4a99a",
                                           "#d5c9f5", "#dcedc1", "#8fb8ed", "#e3c29b"};
  return kColours[rank % std::size(kColours)];
}

// Breaks `text` into lines that fit under a panel, and returns the y below them.
double DrawCaption(SvgCanvas& canvas, double x, double y, std::string_view text) {
  constexpr size_t kLineLength = 42;
  for (; !text.empty(); y += 14) {
    size_t length =
        text.size() <= kLineLength ? text.size() : text.find_last_of(" ,:", kLineLength - 1) + 1;
    if (length == 0) length = kLineLength;
    canvas.Text(x + kPanel / 2, y, text.substr(0, length), {.size = 11, .anchor = Anchor::kMiddle});
    text.remove_prefix(length);
  }
  return y;
}

// The panel's top left is at (x, y). Returns the y below its caption.
double DrawPatches(SvgCanvas& canvas, double x, double y, const std::vector<Patch>& patches,
                   const Plane& plane, const std::string& caption) {
  const double sides[] = {plane.dim(0) == Plane::kNoDim ? kPanel / 4 : kPanel, kPanel};
  y += (kPanel - sides[0]) / 2;
  const auto scaled = [&](int axis, int64_t index) {
    return sides[axis] * static_cast<double>(index) / static_cast<double>(plane.length(axis));
  };
  canvas.Fill({x, y, sides[1], sides[0]}, "#f5f7fa");
  for (const Patch& patch : patches) {
    const SvgCanvas::Rectangle area{
        x + scaled(1, patch.extent[1].begin), y + scaled(0, patch.extent[0].begin),
        scaled(1, patch.extent[1].size()), scaled(0, patch.extent[0].size())};
    const std::string label = patch.Label();
    canvas.Fill(area, ColourOf(patch.ranks.front()),
                (patch.ranks.size() > 1 ? "ranks " : "rank ") + Abridged(label));
    const double size = std::floor(
        std::min({13.0, area.height - 1, (area.width - 2) / SvgCanvas::WidthOf(label, 1)}));
    if (size >= 6) {
      canvas.Text(area.x + area.width / 2, area.y + area.height / 2, label,
                  {.size = size, .anchor = Anchor::kMiddle});
    }
  }
  for (int axis = 0; axis < 2; ++axis) {
    if (plane.dim(axis) == Plane::kNoDim) continue;
    const std::string last = absl::StrCat(plane.length(axis));
    const double room = axis == 0 ? 11 : SvgCanvas::WidthOf(last, 9) + 4;
    double free_from = 0;
    for (const int64_t edge : EdgesOf(patches, axis)) {
      const double at = scaled(axis, edge);
      if (edge != plane.length(axis) && (at < free_from || at > sides[axis] - room)) continue;
      free_from = at + room;
      canvas.Text(
          axis == 0 ? x - 4 : x + at, axis == 0 ? y + at : y - 8, absl::StrCat(edge),
          {.size = 9, .anchor = axis == 0 ? Anchor::kEnd : Anchor::kMiddle, .colour = kMuted});
    }
  }
  return DrawCaption(canvas, x, y + sides[0] + 14, Abridged(caption));
}

// Who has a useful value after each stage but the last: the ranks that have reduced or been given
// it.
std::vector<Patch> PatchesAfter(const Plan& plan, Stage stage, const Plane& plane) {
  std::vector<Patch> held;
  plan.ForEachTransfer([&](const Transfer& transfer) {
    if (!plane.Shows(transfer.box)) return;
    const std::array extent = {plane.ExtentOf(transfer.box, 0), plane.ExtentOf(transfer.box, 1)};
    if (stage == Stage::kHostReduce) {
      if (transfer.stage == Stage::kReduce) held.push_back({extent, {transfer.from_rank}});
    } else if (transfer.stage <= stage &&
               (stage == Stage::kReduce
                    ? transfer.stage == stage
                    : transfer.to_place == Place::kTarget || !transfer.reduces())) {
      held.push_back({extent, {transfer.to_rank}});
    }
  });
  // The boxes of different ranks may overlap in part, so cut them along each other's edges.
  const std::array edges = {EdgesOf(held, 0), EdgesOf(held, 1)};
  std::map<std::pair<size_t, size_t>, std::set<int>> cells;
  for (const Patch& patch : held) {
    const auto first = [&](int axis) -> size_t {
      return std::ranges::lower_bound(edges[axis], patch.extent[axis].begin) - edges[axis].begin();
    };
    for (size_t row = first(0); edges[0][row] < patch.extent[0].end; ++row) {
      for (size_t column = first(1); edges[1][column] < patch.extent[1].end; ++column) {
        cells[{row, column}].insert(patch.ranks.front());
      }
    }
  }
  std::vector<Patch> patches;
  for (const auto& [cell, ranks] : cells) {
    Patch patch{{Range{edges[0][cell.first], edges[0][cell.first + 1]},
                 Range{edges[1][cell.second], edges[1][cell.second + 1]}},
                {ranks.begin(), ranks.end()}};
    Patch* left = patches.empty() ? nullptr : &patches.back();
    if (left != nullptr && left->ranks == patch.ranks && left->extent[0] == patch.extent[0] &&
        left->extent[1].end == patch.extent[1].begin) {
      left->extent[1].end = patch.extent[1].end;
    } else {
      patches.push_back(std::move(patch));
    }
  }
  return patches;
}

// A matrix with a row for each sender and a column for each receiver. Many ranks share a row.
double DrawTraffic(SvgCanvas& canvas, double x, double y, const Plan& plan, const Step& step) {
  std::set<int> involved(plan.from().layout().ranks().begin(), plan.from().layout().ranks().end());
  involved.insert(plan.to().layout().ranks().begin(), plan.to().layout().ranks().end());
  const int ranks_per_row =
      (static_cast<int>(involved.size()) + kMostMatrixRows - 1) / kMostMatrixRows;
  std::map<int, int> row_of;
  std::vector<Patch> rows;
  for (const int rank : involved) {
    if (row_of.size() % ranks_per_row == 0) rows.emplace_back();
    rows.back().ranks.push_back(rank);
    row_of[rank] = static_cast<int>(rows.size()) - 1;
  }
  std::map<std::pair<int, int>, int64_t> bytes;
  int64_t most = 0;
  ForEachTransferOfStep(plan, step, [&](const Transfer& transfer) {
    most = std::max(most, bytes[{row_of[transfer.from_rank], row_of[transfer.to_rank]}] +=
                          transfer.box.volume() * SizeOf(plan.dtype()));
  });

  const double side = kPanel / static_cast<double>(rows.size());
  canvas.Fill({x, y, kPanel, kPanel}, "#f5f7fa");
  for (const auto& [cell, amount] : bytes) {
    const double share = static_cast<double>(amount) / static_cast<double>(most);
    const SvgCanvas::Rectangle area{x + cell.second * side, y + cell.first * side, side, side};
    const std::string label = FormatBytes(amount);
    canvas.Fill(
        area,
        absl::StrFormat("#%02x%02x%02x", static_cast<int>(220 - 120 * share),
                        static_cast<int>(235 - 70 * share), 250),
        absl::StrCat(rows[cell.first].Label(), " to ", rows[cell.second].Label(), ": ", label));
    const size_t space = label.find(' ');
    const double size = std::floor(std::min(10.0, (side - 2) / SvgCanvas::WidthOf("1.234", 1)));
    if (size < 7) continue;
    canvas.Text(area.x + side / 2, area.y + (side - size) / 2, label.substr(0, space),
                {.size = size, .anchor = Anchor::kMiddle});
    canvas.Text(area.x + side / 2, area.y + (side + size) / 2, label.substr(space + 1),
                {.size = size, .anchor = Anchor::kMiddle});
  }
  const auto every = static_cast<size_t>(
      std::ceil((SvgCanvas::WidthOf(absl::StrCat(*involved.rbegin()), 9) + 5) / side));
  for (size_t row = 0; row < rows.size(); row += every) {
    const double middle = (static_cast<double>(row) + 0.5) * side;
    const std::string label = absl::StrCat(rows[row].ranks.front());
    canvas.Text(x - 4, y + middle, label, {.size = 9, .anchor = Anchor::kEnd, .colour = kMuted});
    canvas.Text(x + middle, y - 8, label, {.size = 9, .anchor = Anchor::kMiddle, .colour = kMuted});
  }
  return DrawCaption(canvas, x, y + kPanel + 14, "sent by rank (row) to rank (column)");
}

double DrawTitle(SvgCanvas& canvas, double y, const std::string& title, const Plane& plane) {
  canvas.Text(0, y + kLine / 2, title, {.size = 14, .bold = true});
  if (plane.Caption().empty()) return y + 1.3 * kLine;
  canvas.Text(0, y + 1.5 * kLine, plane.Caption(), {.size = 11, .colour = kMuted});
  return y + 2.3 * kLine;
}

double DrawSteps(SvgCanvas& canvas, double y, const Plan& plan, const std::vector<Step>& steps,
                 const Plane& plane) {
  std::vector<Patch> before = PatchesOf(plan.from(), plane);
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    std::vector<Patch> after = i + 1 == steps.size() ? PatchesOf(plan.to(), plane)
                                                     : PatchesAfter(plan, step.last_stage, plane);
    canvas.Text(0, y + kLine / 2, absl::StrCat(i + 1, ". ", DescribeStep(step)), {});
    const double top = y + 2.3 * kLine;
    y = kLine / 2 +
        std::max({DrawPatches(canvas, kGutter, top, before, plane, step.before),
                  DrawTraffic(canvas, kColumn + kGutter, top, plan, step),
                  DrawPatches(canvas, 2 * kColumn + kGutter, top, after, plane, step.after)});
    for (const double column : {kColumn, 2 * kColumn}) {
      canvas.Arrow(column - 30, column + 10, top + kPanel / 2);
    }
    before = std::move(after);
  }
  return y;
}

}  // namespace

std::string LayoutsAsSvg(const std::vector<TitledLayout>& layouts) {
  SvgCanvas canvas;
  double y = 0;
  for (const auto& [title, layout] : layouts) {
    const Plane plane({&layout});
    y = DrawTitle(canvas, y, title, plane);
    y = kLine + DrawPatches(canvas, kGutter, y + kLine, PatchesOf(layout, plane), plane,
                            layout.layout().ToString());
  }
  return canvas.Document();
}

absl::StatusOr<std::string> PlanAsSvg(const PlanFile& moves, const PlanReport& report) {
  SvgCanvas canvas;
  double y = 0;
  for (const std::vector<size_t>& group : GroupEqualPlans(moves.plans)) {
    const Plan& plan = moves.plans[group.front()];
    if (const int ranks =
            std::max(plan.from().layout().mesh().size(), plan.to().layout().mesh().size());
        ranks > kMostRanksDrawn) {
      return Invalid("--svg draws plans of at most ", kMostRanksDrawn, " ranks, not ", ranks,
                     "; draw a smaller mesh of the same kind");
    }
    const Plane plane({&plan.from(), &plan.to()});
    y = DrawTitle(canvas, y,
                  DescribeTensors(moves.names[group.front()], std::ssize(group),
                                  plan.from().shape(), plan.dtype()),
                  plane);
    y = kLine / 2 + DrawSteps(canvas, y, plan, report.steps[group.front()], plane);
  }
  return canvas.Document();
}

}  // namespace dtensor::cli
