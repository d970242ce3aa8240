#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace dtensor::shm {

// One end of a ring buffer that carries a phase's sends from memory that the peer can't map. Both
// ends count the bytes that ever passed between the two ranks, so nothing is reset between phases.
// Each send starts on a cache line, so no element wraps around the ring's end.
class RingEnd {
 public:
  static constexpr int64_t kAlignment = 64;

  RingEnd() = default;
  // `ring_bytes` is a multiple of kAlignment. `position` is this end's count so far.
  RingEnd(std::byte* ring, int64_t ring_bytes, int64_t position)
      : ring_(ring), ring_bytes_(ring_bytes), position_(position) {}

  std::byte* address() const { return ring_ + offset_; }
  int64_t position() const { return position_; }

  // How many bytes can be written or read at address(), given the other end's position.
  int64_t Writable(int64_t consumed) const { return Limit(consumed + ring_bytes_ - position_); }
  int64_t Readable(int64_t written) const { return Limit(written - position_); }

  void Advance(int64_t bytes, bool ends_send) {
    if (ends_send) bytes += -(position_ + bytes) & (kAlignment - 1);
    position_ += bytes;
    offset_ = offset_ + bytes == ring_bytes_ ? 0 : offset_ + bytes;
  }

 private:
  // A quarter of the ring at a time, so that the two ends work at once.
  int64_t Limit(int64_t bytes) const {
    return std::clamp<int64_t>(bytes, 0, std::min(ring_bytes_ - offset_, ring_bytes_ / 4));
  }

  std::byte* ring_ = nullptr;
  int64_t ring_bytes_ = 0;
  int64_t position_ = 0;
  int64_t offset_ = 0;
};

}  // namespace dtensor::shm
