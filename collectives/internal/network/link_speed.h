#pragma once

#include <chrono>
#include <cstdint>

namespace dtensor::network {

// Whether this rank's last long messages came slowly.
class LinkSpeed {
 public:
  using Clock = std::chrono::steady_clock;

  void Observe(int64_t bytes, Clock::duration taken) {
    if (bytes >= kLeastTimedBytes) is_slow_ = taken > bytes * kMostTimeOfAByte;
  }
  bool is_slow() const { return is_slow_; }

 private:
  static constexpr int64_t kLeastTimedBytes = 384 << 10;
  // 4 Gbit/s.
  static constexpr std::chrono::nanoseconds kMostTimeOfAByte{2};

  bool is_slow_ = false;
};

}  // namespace dtensor::network
