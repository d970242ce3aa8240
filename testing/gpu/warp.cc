#include "dtensor/testing/gpu/warp.h"

#include <ucontext.h>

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

  bool Run(absl::FunctionRef<void()> body) {
    body_ = &body;
    for (Lane& lane : lanes_) lane.shuffles = 0;
    // The last lane goes first, since no order is promised.
    lane_ = kTeamThreads - 1;
    if (kTeamThreads == 1) return body(), true;
    Start();
    // Changing stacks is slow, and most kernels never shuffle.
    if (lanes_[lane_].has_ended) {
      is_on_own_stack_ = false;
      has_stray_shuffle_ = false;
      while (--lane_ >= 0) body();
      is_on_own_stack_ = true;
      return !has_stray_shuffle_;
    }
    while (--lane_ >= 0) Start();
    while (true) {
      int ended = 0;
      for (const Lane& lane : lanes_) ended += lane.has_ended ? 1 : 0;
      if (ended > 0) return ended == kTeamThreads;
      for (lane_ = kTeamThreads - 1; lane_ >= 0; --lane_)
        swapcontext(&host_, &lanes_[lane_].context);
    }
  }

  const uint64_t* Share(uint64_t value) {
    // A lane may give its next value before the others have read this one.
    uint64_t* const values = shared_[lanes_[lane_].shuffles++ % 2];
    values[lane_] = value;
    has_stray_shuffle_ = !is_on_own_stack_;
    if (kTeamThreads > 1 && is_on_own_stack_) swapcontext(&lanes_[lane_].context, &host_);
    return values;
  }

  int lane() const { return lane_; }

 private:
  struct Lane {
    ucontext_t context;
    uint64_t shuffles;
    bool has_ended;
    std::byte stack[64 << 10];
  };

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
  Lane lanes_[kTeamThreads];
  uint64_t shared_[2][kTeamThreads] = {};
  int lane_ = 0;
  bool is_on_own_stack_ = true;
  bool has_stray_shuffle_ = false;
};

}  // namespace

bool RunWarp(absl::FunctionRef<void()> body) { return HostWarp::Only().Run(body); }
int Thread() { return HostWarp::Only().lane(); }
const uint64_t* ShareInWarp(uint64_t value) { return HostWarp::Only().Share(value); }

}  // namespace dtensor::math::warp
