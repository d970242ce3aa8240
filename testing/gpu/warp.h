#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/functional/function_ref.h"

// A warp on the host. Its lanes take turns, and each runs until the next shuffle, so one that
// relies on another's work without a shuffle between them sees none of it.
namespace dtensor::math::warp {

// A sanitizer can't follow a thread that changes stacks.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr int kMostThreads = 1;
#else
inline constexpr int kMostThreads = 32;
#endif

// Runs `body` on every lane of a group. Returns the rule that it broke, or null.
const char* RunWarp(absl::FunctionRef<void()> body, int group_threads = kMostThreads);

int Thread();
int GroupThreads();
inline float Product(float a, float b) { return a * b; }
inline void PublishToHost() {}
// These must be aligned.
uint4 LoadVector(const std::byte& from);
void StoreVector(std::byte& to, uint4 value);
// Waits for every lane's value. They stay until this lane's next call.
const uint64_t* ShareInWarp(uint64_t value);

// In the order of the GPU's shuffles.
template <typename T, typename Combine>
T GroupFold(T value, Combine combine) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const uint64_t* const shared = ShareInWarp(bits);
  T values[kMostThreads];
  for (int i = 0, lane = Thread(); i < kMostThreads; ++i)
    std::memcpy(&values[i], &shared[i ^ lane], sizeof(T));
  for (int distance = kMostThreads / 2; distance > 0; distance /= 2) {
    for (int i = 0; i < distance; ++i) values[i] = combine(values[i], values[i + distance]);
  }
  return values[0];
}

}  // namespace dtensor::math::warp
