#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <thread>

namespace dtensor {

// The end of a timeout that begins now.
class Deadline {
 public:
  explicit Deadline(std::chrono::milliseconds timeout)
      : end_(Clock::now() + std::min<std::chrono::milliseconds>(timeout, std::chrono::years(10))) {}

  std::chrono::milliseconds left() const {
    return std::max(std::chrono::ceil<std::chrono::milliseconds>(end_ - Clock::now()), {});
  }
  bool has_passed() const { return left().count() == 0; }
  // For poll: 0 once it has passed, and never more than a minute.
  int poll_milliseconds() const {
    return static_cast<int>(std::min<int64_t>(left().count(), 60'000));
  }

  // Between two tries: sleeps longer each time. Returns false, at once, if it has passed.
  bool Nap(std::chrono::milliseconds longest = std::chrono::milliseconds(20)) {
    if (has_passed()) return false;
    std::this_thread::sleep_for(nap_);
    nap_ = std::min<std::chrono::microseconds>(nap_ * 3 / 2, longest);
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point end_;
  std::chrono::microseconds nap_{100};
};

}  // namespace dtensor
