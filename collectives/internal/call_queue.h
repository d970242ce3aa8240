#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "dtensor/collectives/communicator.h"
#include "dtensor/collectives/internal/gpu_order.h"

namespace dtensor {

struct QueuedCall {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::function<absl::Status(QueuedCall&)> run;
  GpuOrder order;
  absl::Status status;
  std::atomic<bool> done = false;
};

// Runs one rank's asynchronous calls one at a time, in order. A background thread takes them, but
// a thread that waits runs them itself if it gets there first, which saves two context switches.
// Small calls are usually waited for at once. So after one, the thread looks for work every
// millisecond for a while, and is not woken for the next.
class CallQueue : public std::enable_shared_from_this<CallQueue> {
 public:
  // `poison` stops the running call, when a thread that waits for it is interrupted.
  explicit CallQueue(std::function<void(const absl::Status&)> poison)
      : poison_(std::move(poison)) {}

  Handle Push(std::shared_ptr<QueuedCall> call);
  void WaitFor(const QueuedCall& call);
  void WaitForAll();
  // Waits for all, and ends the background thread.
  void Stop();

  // Whether this thread runs a call that nobody waits for yet. If it polled, it would take a core
  // from the computation that the call overlaps.
  static bool IsRunningAhead();

 private:
  void RunNext(std::unique_lock<std::mutex>& lock);
  void Serve();
  template <typename Condition>
  void WaitUntil(Condition is_met);

  const std::function<void(const absl::Status&)> poison_;
  std::mutex mutex_;
  std::condition_variable call_ended_;
  std::condition_variable work_came_;
  std::deque<std::shared_ptr<QueuedCall>> waiting_;
  // Waiting or running.
  std::atomic<int> unfinished_ = 0;
  std::atomic<int> waiters_ = 0;
  bool running_ = false;
  bool stopping_ = false;
  bool is_asleep_ = false;
  int looks_left_ = 0;
  std::thread background_;
};

}  // namespace dtensor
