#include "dtensor/cli/progress_bar.h"

#include <cmath>
#include <ostream>
#include <utility>

#include "absl/strings/str_format.h"
#include "dtensor/base/text.h"

namespace dtensor::cli {

using namespace std::chrono_literals;

ProgressBar::ProgressBar(std::ostream& out, bool is_terminal, Clock::time_point start)
    : out_(out),
      is_terminal_(is_terminal),
      start_(start),
      next_(start + (is_terminal ? 200ms : 2s)) {}

void ProgressBar::Show(int64_t done, int64_t total, Clock::time_point now) {
  if (now < next_ || done <= 0) return;
  next_ = now + (is_terminal_ ? 100ms : 10s);
  constexpr int kWidth = 20;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const auto left = static_cast<int64_t>(std::ceil(seconds / share - seconds));
  const std::string line = absl::StrFormat(
      "[%-*s] %3d%%  %s of %s  %s/s  %d:%02d left", kWidth,
      std::string(static_cast<int>(share * kWidth), '#'), static_cast<int>(100 * share),
      FormatBytes(done), FormatBytes(total),
      FormatBytes(static_cast<int64_t>(static_cast<double>(done) / seconds)), left / 60, left % 60);
  out_ << (is_terminal_ ? "\r" + line + "\x1b[K" : line + "\n") << std::flush;
  is_drawn_ = is_terminal_;
}

void ProgressBar::Clear() {
  if (std::exchange(is_drawn_, false)) out_ << "\r\x1b[K" << std::flush;
}

}  // namespace dtensor::cli
