#include "dtensor/testing/gpu/warp.h"

#include <ucontext.h>

#include <algorithm>
#include <cstddef>

namespace dtensor::math::warp {
namespace {

// The machine's lock lets only one run at a time.
class HostWarp {
 public:
  static HostWarp& Only() {
    static auto* const warp = new HostWarp;
    return *warp;
  }

  const char* Run(absl::FunctionRef<void()> body, int threads) {
    body_ = &body;
    threads_ = std::min(threads, kMostThreads);
    fault_ = nullptr;
    for (Lane& lane : lanes_) lane.shuffles = 0;
    // The last lane goes first, since no order is promised.
    lane_ = threads_ - 1;
    if (kMostThreads > 1 && threads_ == kMostThreads) {
      is_on_own_stack_ = true;
      Start();
      if (!lanes_[lane_--].has_ended) return TakeTurns();
    }
    // Changing stacks is slow, and most kernels never shuffle.
    is_on_own_stack_ = false;
    for (; lane_ >= 0; --lane_) body();
    return fault_;
  }

  const uint64_t* Share(uint64_t value) {
    // A lane may give its next value before the others have read this one.
    uint64_t* const values = shared_[lanes_[lane_].shuffles++ % 2];
    values[lane_] = value;
    if (is_on_own_stack_) {
      swapcontext(&lanes_[lane_].context, &host_);
    } else if (kMostThreads > 1) {
      fault_ = kStrayShuffle;
    }
    return values;
  }

  void ExpectAligned(const std::byte* vector) {
    if (reinterpret_cast<uintptr_t>(vector) % sizeof(uint4) != 0)
      fault_ = "a vector is not aligned";
  }

  int lane() const { return lane_; }
  int threads() const { return threads_; }

 private:
  static constexpr const char* kStrayShuffle = "only some lanes of a warp shuffle";

  struct Lane {
    ucontext_t context;
    uint64_t shuffles;
    bool has_ended;
    std::byte stack[64 << 10];
  };

  const char* TakeTurns() {
    for (; lane_ >= 0; --lane_) Start();
    while (true) {
      const auto ended = std::ranges::count(lanes_, true, &Lane::has_ended);
      if (ended > 0) return ended == kMostThreads ? fault_ : kStrayShuffle;
      for (lane_ = kMostThreads - 1; lane_ >= 0; --lane_)
        swapcontext(&host_, &lanes_[lane_].context);
    }
  }

  void Start() {
    Lane& lane = lanes_[lane_];
    lane.has_ended = false;
    getcontext(&lane.context);
    lane.context.uc_stack = {.ss_sp = lane.stack, .ss_flags = 0, .ss_size = sizeof(lane.stack)};
    lane.context.uc_link = &host_;
    makecontext(&lane.context, RunLane, 0);
    swapcontext(&host_, &lane.context);
  }

  static void RunLane() {
    HostWarp& warp = Only();
    (*warp.body_)();
    warp.lanes_[warp.lane_].has_ended = true;
  }

  const absl::FunctionRef<void()>* body_ = nullptr;
  ucontext_t host_;
  Lane lanes_[kMostThreads];
  uint64_t shared_[2][kMostThreads] = {};
  int lane_ = 0;
  bool is_on_own_stack_ = true;
  int threads_ = 0;
  const char* fault_ = nullptr;
};

}  // namespace

const char* RunWarp(absl::FunctionRef<void()> body, int group_threads) {
  return HostWarp::Only().Run(body, group_threads);
}
int GroupThreads() { return HostWarp::Only().threads(); }
int Thread() { return HostWarp::Only().lane(); }
const uint64_t* ShareInWarp(uint64_t value) { return HostWarp::Only().Share(value); }

uint4 LoadVector(const std::byte& from) {
  HostWarp::Only().ExpectAligned(&from);
  uint4 value;
  std::memcpy(&value, &from, sizeof(value));
  return value;
}

void StoreVector(std::byte& to, uint4 value) {
  HostWarp::Only().ExpectAligned(&to);
  std::memcpy(&to, &value, sizeof(value));
}

}  // namespace dtensor::math::warp
