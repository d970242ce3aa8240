#pragma once

#include <string>
#include <string_view>

namespace dtensor::cli {

// An SVG document that grows to fit what is drawn on it. Text stays text.
class SvgCanvas {
 public:
  struct Rectangle {
    double x;
    double y;
    double width;
    double height;
  };
  enum class Anchor { kStart, kMiddle, kEnd };
  struct TextStyle {
    double size = 12;
    Anchor anchor = Anchor::kStart;
    bool bold = false;
    std::string_view colour = "#1f2933";
  };

  // An estimate, which the monospaced font makes a good one.
  static double WidthOf(std::string_view text, double size) {
    return 0.61 * size * static_cast<double>(text.size());
  }

  // `tooltip` shows under the pointer.
  void Fill(const Rectangle& area, std::string_view colour, std::string_view tooltip = {});
  // `y` is the middle of the line.
  void Text(double x, double y, std::string_view text, const TextStyle& style);
  void Arrow(double from_x, double to_x, double y);

  std::string Document() const;

 private:
  void Cover(double x, double y);

  std::string body_;
  double width_ = 0;
  double height_ = 0;
};

}  // namespace dtensor::cli
