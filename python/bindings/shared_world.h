#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "dtensor/collectives/world.h"
#include "dtensor/python/bindings/bindings.h"

namespace dtensor::python {

// A mutex for long calls: waiting for it stops at Ctrl-C. Lock it without the GIL.
class Turn {
 public:
  void lock() {  // NOLINT(readability-identifier-naming)
    if (owner_ == std::this_thread::get_id())
      throw Error(
          absl::FailedPreconditionError("a signal handler can't use a group that is in a call"));
    // The first try reads no clock.
    while (!mutex_.try_lock() && !mutex_.try_lock_for(std::chrono::milliseconds(50)))
      OrThrow(InterruptScope::Check());
    owner_ = std::this_thread::get_id();
  }
  void unlock() {  // NOLINT(readability-identifier-naming)
    owner_ = std::thread::id();
    mutex_.unlock();
  }

 private:
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

// A World that Python's threads take in turns, and that may be closed while they refer to it.
class SharedWorld {
 public:
  explicit SharedWorld(std::unique_ptr<World> world) : world_(std::move(world)) {}
  ~SharedWorld() {
    // A forked child would leave the world in its parent's name.
    if (getpid() != process_) std::ignore = world_.release();
  }

  // As RunLong, with this thread's turn.
  template <typename Work>
  auto Use(Work work) {
    return RunLong([&] {
      const std::lock_guard turn(turn_);
      if (world_ == nullptr)
        throw Error(absl::FailedPreconditionError("the process group has been destroyed"));
      return work(*world_);
    });
  }

  // For the calls that World allows on any thread. Does nothing once it is closed.
  template <typename Work>
  void Aside(Work work) {
    const nb::gil_scoped_release release;
    const std::shared_lock lock(existence_);
    if (world_ != nullptr) work(*world_);
  }

  // Call it without the GIL. Calls that are pending get `patience`, and so do the others' goodbyes.
  void Close(std::chrono::milliseconds patience) {
    if (const std::shared_lock lock(existence_); world_ != nullptr)
      world_->SetTimeout(patience).IgnoreError();
    const std::lock_guard turn(turn_);
    std::unique_ptr<World> ending;
    const std::lock_guard lock(existence_);
    ending = std::move(world_);
  }

 private:
  std::unique_ptr<World> world_;
  const pid_t process_ = getpid();
  Turn turn_;
  std::shared_mutex existence_;
};

}  // namespace dtensor::python
