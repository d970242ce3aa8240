#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "absl/functional/function_ref.h"

// A warp on the host. Its lanes take turns, and each runs until the next shuffle, so one that
// relies on another's work without a shuffle between them sees none of it.
namespace dtensor::math::warp {

// A sanitizer can't follow a thread that changes stacks.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr int kTeamThreads = 1;
#else
inline constexpr int kTeamThreads = 32;
#endif

// Runs `body` on every lane. Returns false if some lanes ended while others waited in a shuffle.
bool RunWarp(absl::FunctionRef<void()> body);

int Thread();
// Waits for every lane's value. They stay until this lane's next call.
const uint64_t* ShareInWarp(uint64_t value);

// In the order of the GPU's shuffles.
template <typename T, typename Combine>
T TeamFold(T value, Combine combine) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const uint64_t* const shared = ShareInWarp(bits);
  T values[kTeamThreads];
  for (int i = 0, lane = Thread(); i < kTeamThreads; ++i)
    std::memcpy(&values[i], &shared[i ^ lane], sizeof(T));
  for (int distance = kTeamThreads / 2; distance > 0; distance /= 2) {
    for (int i = 0; i < distance; ++i) values[i] = combine(values[i], values[i + distance]);
  }
  return values[0];
}

// A GPU's arithmetic has one NaN, where a CPU's passes on an operand's.
inline float AsComputed(float value) {
  return std::isnan(value) ? std::bit_cast<float>(0x7fffffff) : value;
}

}  // namespace dtensor::math::warp
