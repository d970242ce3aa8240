#include "dtensor/cli/svg_canvas.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {
namespace {

constexpr double kMargin = 16;

std::string AsXml(std::string_view text) {
  // XML has no way to write U+FFFE and U+FFFF.
  return absl::StrReplaceAll(
      Escaped(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\xef\xbf\xbe", "?"}, {"\xef\xbf\xbf", "?"}});
}

}  // namespace

void SvgCanvas::Fill(const Rectangle& area, std::string_view colour, std::string_view tooltip) {
  absl::StrAppendFormat(&body_, R"(<rect x="%.5g" y="%.6g" width="%.4g" height="%.4g" fill="%s")",
                        area.x, area.y, area.width, area.height, colour);
  // An outline would hide a thin patch.
  if (std::min(area.width, area.height) >= 4) body_ += R"( stroke="#52606d" stroke-width="0.6")";
  body_ += tooltip.empty() ? "/>\n" : absl::StrCat("><title>", AsXml(tooltip), "</title></rect>\n");
  Cover(area.x + area.width, area.y + area.height);
}

void SvgCanvas::Text(double x, double y, std::string_view text, const TextStyle& style) {
  constexpr const char* kAnchors[] = {"start", "middle", "end"};
  const int anchor = static_cast<int>(style.anchor);
  absl::StrAppendFormat(
      &body_,
      R"(<text x="%.5g" y="%.6g" font-size="%g" text-anchor="%s" fill="%s"%s>%s</text>)"
      "\n",
      x, y + 0.35 * style.size, style.size, kAnchors[anchor], style.colour,
      style.bold ? R"( font-weight="bold")" : "", AsXml(text));
  Cover(x + WidthOf(text, style.size) * (2 - anchor) / 2, y + style.size / 2);
}

void SvgCanvas::Arrow(double from_x, double to_x, double y) {
  absl::StrAppendFormat(
      &body_,
      R"(<path d="M%.5g %.6gH%.5gm-6 -5l6 5l-6 5" fill="none" stroke="#52606d" stroke-width="1.5"/>)"
      "\n",
      from_x, y, to_x);
}

std::string SvgCanvas::Document() const {
  return absl::StrFormat(
      R"svg(<svg xmlns="http://www.w3.org/2000/svg" width="%1$.0f" height="%2$.0f" viewBox="0 0 %1$.0f %2$.0f" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace">
<rect width="100%%" height="100%%" fill="white"/>
<g transform="translate(%3$g %3$g)">
%4$s</g>
</svg>
)svg",
      width_ + 2 * kMargin, height_ + 2 * kMargin, kMargin, body_);
}

void SvgCanvas::Cover(double x, double y) {
  width_ = std::max(width_, x);
  height_ = std::max(height_, y);
}

}  // namespace dtensor::cli
