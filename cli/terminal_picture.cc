#include "dtensor/cli/terminal_picture.h"

#include <algorithm>
#include <ostream>

#include "absl/strings/str_format.h"
#include "dtensor/base/text.h"
#include "dtensor/cli/plane.h"

namespace dtensor::cli {
namespace {

constexpr int kMostRows = 16;
constexpr int kLineWidth = 100;
constexpr size_t kLongestLabel = 18;
// Pale backgrounds of the 256-colour palette, for black text.
constexpr int kBackgrounds[] = {153, 223, 157, 218, 189, 229, 159, 217, 183, 194, 117, 216};

std::string Centred(const std::string& text, int width) {
  const int left = (width - static_cast<int>(text.size())) / 2;
  return absl::StrFormat("%*s%-*s", left, "", width - left, text);
}

std::string ShortLabel(const Patch& patch) {
  const std::string label = patch.Label();
  return label.size() <= kLongestLabel
             ? label
             : label.substr(0, label.rfind(',', kLongestLabel - 4)) + ",...";
}

class Grid {
 public:
  Grid(const BoundLayout& layout, const Plane& plane)
      : plane_(plane), patches_(PatchesOf(layout, plane)) {
    for (int axis = 0; axis < 2; ++axis) edges_[axis] = EdgesOf(patches_, axis);
    for (const Patch& patch : patches_) {
      cell_width_ = std::max(cell_width_, static_cast<int>(ShortLabel(patch).size()) + 2);
    }
    cell_width_ = std::max(cell_width_, static_cast<int>(Heading(1, count(1) - 1).size()) + 1);
    margin_ = 3 + static_cast<int>(Heading(0, count(0) - 1).size());
    rows_ = std::min(count(0), kMostRows);
    columns_ = std::clamp((kLineWidth - margin_ - 1) / (cell_width_ + 1), 1, count(1));
  }

  void Draw(bool colour, std::ostream& out) const {
    std::string headings(margin_, ' ');
    for (int column = 0; column < columns_; ++column) {
      headings += " " + Centred(Heading(1, column), cell_width_);
    }
    if (plane_.dim(1) != Plane::kNoDim) {
      out << headings.erase(headings.find_last_not_of(' ') + 1) << '\n';
    }
    for (int row = 0; row < rows_; ++row) {
      out << (row == 0 ? Rule("┌", "┬", "┐") : Rule("├", "┼", "┤"))
          << absl::StrFormat("%*s │", margin_ - 1, Heading(0, row));
      for (int column = 0; column < columns_; ++column) {
        const Patch& patch = PatchAt(row, column);
        if (colour) {
          out << "\x1b[30;48;5;" << kBackgrounds[patch.ranks.front() % std::size(kBackgrounds)]
              << 'm';
        }
        out << Centred(ShortLabel(patch), cell_width_) << (colour ? "\x1b[0m│" : "│");
      }
      out << '\n';
    }
    out << Rule("└", "┴", "┘");
    if (rows_ < count(0) || columns_ < count(1)) {
      out << absl::StrFormat("%*sthe first %dx%d of %dx%d blocks\n", margin_, "", rows_, columns_,
                             count(0), count(1));
    }
    if (!plane_.Caption().empty()) out << std::string(margin_, ' ') << plane_.Caption() << '\n';
  }

 private:
  int count(int axis) const { return static_cast<int>(edges_[axis].size()) - 1; }

  std::string Heading(int axis, int index) const {
    return plane_.dim(axis) == Plane::kNoDim
               ? ""
               : absl::StrFormat("%d:%d", edges_[axis][index], edges_[axis][index + 1]);
  }

  std::string Rule(const char* left, const char* middle, const char* right) const {
    std::string rule(margin_, ' ');
    for (int column = 0; column < columns_; ++column) {
      rule += column == 0 ? left : middle;
      for (int i = 0; i < cell_width_; ++i) rule += "─";
    }
    return rule + right + "\n";
  }

  const Patch& PatchAt(int row, int column) const {
    const auto has = [](const Range& range, int64_t index) {
      return range.begin <= index && index < range.end;
    };
    return *std::ranges::find_if(patches_, [&](const Patch& patch) {
      return has(patch.extent[0], edges_[0][row]) && has(patch.extent[1], edges_[1][column]);
    });
  }

  const Plane& plane_;
  const std::vector<Patch> patches_;
  std::array<std::vector<int64_t>, 2> edges_;
  int cell_width_ = 7;
  int margin_;
  int rows_;
  int columns_;
};

}  // namespace

void DrawInTerminal(const BoundLayout& layout, bool colour, std::ostream& out) {
  if (NumElements(layout.shape()) == 0) return;
  Grid(layout, Plane({&layout})).Draw(colour, out);
  if (const std::optional<Reduction> reduction = layout.layout().reduction()) {
    out << "  Each block is the " << ToString(*reduction) << " of "
        << Counted(layout.layout().addend_count(), "addend") << ".\n";
  }
  out << '\n';
}

}  // namespace dtensor::cli
