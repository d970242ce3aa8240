#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>

namespace dtensor::cli {

// Shows how long work is going, with its speed and the time left. Short work shows nothing. On a
// terminal one line is redrawn, and elsewhere a line is added now and then.
class ProgressBar {
 public:
  using Clock = std::chrono::steady_clock;

  ProgressBar(std::ostream& out, bool is_terminal, Clock::time_point start = Clock::now());
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  void Show(int64_t done, int64_t total, Clock::time_point now = Clock::now());
  void Clear();

 private:
  std::ostream& out_;
  const bool is_terminal_;
  const Clock::time_point start_;
  Clock::time_point next_;
  bool is_drawn_ = false;
};

}  // namespace dtensor::cli
