#include "dtensor/collectives/internal/call_queue.h"

#include "dtensor/base/interrupt.h"

namespace dtensor {
namespace {

// Set on a queue's background thread.
thread_local const CallQueue* served_queue = nullptr;

}  // namespace

template <typename Condition>
void CallQueue::WorkUntil(Condition is_met) {
  std::unique_lock lock(mutex_);
  while (!is_met()) {
    if (running_ || waiting_.empty()) {
      if (served_queue == this) {
        changed_.wait(lock);
      } else if (changed_.wait_for(lock, std::chrono::milliseconds(50)) ==
                 std::cv_status::timeout) {
        lock.unlock();
        if (const absl::Status stop = InterruptScope::Check(); !stop.ok()) poison_(stop);
        lock.lock();
      }
      continue;
    }
    const std::shared_ptr<QueuedCall> call = std::move(waiting_.front());
    waiting_.pop_front();
    running_ = true;
    lock.unlock();
    call->status = call->run(*call);
    lock.lock();
    running_ = false;
    call->done = true;
    --unfinished_;
    changed_.notify_all();
  }
}

template <typename Condition>
void CallQueue::WaitUntil(Condition is_met) {
  ++waiters_;
  WorkUntil(is_met);
  --waiters_;
}

bool CallQueue::IsRunningAhead() { return served_queue != nullptr && served_queue->waiters_ == 0; }

Handle CallQueue::Push(std::shared_ptr<QueuedCall> call) {
  Handle handle;
  handle.queue_ = shared_from_this();
  handle.call_ = std::move(call);
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(handle.call_);
    ++unfinished_;
    if (!background_.joinable()) {
      background_ = std::thread([this] {
        served_queue = this;
        WorkUntil([this] { return stopping_; });
      });
    }
  }
  changed_.notify_all();
  return handle;
}

void CallQueue::WaitFor(const QueuedCall& call) {
  WaitUntil([&] { return call.done.load(); });
}

void CallQueue::WaitForAll() {
  if (unfinished_ != 0) WaitUntil([this] { return unfinished_ == 0; });
}

void CallQueue::Stop() {
  WaitForAll();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (background_.joinable()) background_.join();
}

Handle& Handle::operator=(Handle&& other) noexcept {
  if (this == &other) return *this;
  Wait().IgnoreError();
  queue_ = std::move(other.queue_);
  call_ = std::move(other.call_);
  status_ = std::move(other.status_);
  return *this;
}

// A failure has poisoned the world, so the next call reports it.
Handle::~Handle() { Wait().IgnoreError(); }

bool Handle::IsDone() const try {
  return call_ == nullptr || (call_->done && call_->order.ended().IsReached());
} catch (const Error&) {
  return true;  // The GPU has failed, which Wait reports.
}

absl::Status Handle::Wait() {
  if (call_ != nullptr) {
    queue_->WaitFor(*call_);
    status_ = std::move(call_->status);
    try {
      call_->order.Complete(call_->inputs, call_->outputs);
    } catch (const Error& error) {
      status_.Update(error.status());
    }
    call_ = nullptr;
    queue_ = nullptr;
  }
  return status_;
}

}  // namespace dtensor
