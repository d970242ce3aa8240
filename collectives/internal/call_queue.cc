#include "dtensor/collectives/internal/call_queue.h"

#include "dtensor/base/interrupt.h"

namespace dtensor {
namespace {

// Set on a queue's background thread.
thread_local const CallQueue* served_queue = nullptr;

constexpr std::chrono::milliseconds kLookInterval(1);
constexpr int kLooksAfterSmallCall = 50;

// Such a call takes less time than waking a thread does.
bool IsSmall(const QueuedCall& call) {
  int64_t bytes = 0;
  for (const std::vector<Tensor>* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& tensor : *tensors) {
      if (!tensor.device().is_cpu()) return false;
      bytes += tensor.num_bytes();
    }
  }
  return bytes <= 64 << 10;
}

}  // namespace

void CallQueue::RunNext(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<QueuedCall> call = std::move(waiting_.front());
  waiting_.pop_front();
  running_ = true;
  lock.unlock();
  call->status = call->run(*call);
  lock.lock();
  running_ = false;
  call->done = true;
  --unfinished_;
  call_ended_.notify_all();
}

void CallQueue::Serve() {
  served_queue = this;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (!running_ && !waiting_.empty()) {
      RunNext(lock);
    } else if (looks_left_ > 0) {
      --looks_left_;
      work_came_.wait_for(lock, kLookInterval);
    } else {
      is_asleep_ = true;
      work_came_.wait(lock);
      is_asleep_ = false;
    }
  }
}

template <typename Condition>
void CallQueue::WaitUntil(Condition is_met) {
  ++waiters_;
  std::unique_lock lock(mutex_);
  while (!is_met()) {
    if (!running_ && !waiting_.empty()) {
      RunNext(lock);
    } else if (call_ended_.wait_for(lock, std::chrono::milliseconds(50)) ==
               std::cv_status::timeout) {
      lock.unlock();
      if (const absl::Status stop = InterruptScope::Check(); !stop.ok()) poison_(stop);
      lock.lock();
    }
  }
  if (!running_ && !waiting_.empty()) work_came_.notify_one();
  --waiters_;
}

bool CallQueue::IsRunningAhead() { return served_queue != nullptr && served_queue->waiters_ == 0; }

Handle CallQueue::Push(std::shared_ptr<QueuedCall> call) {
  Handle handle;
  handle.queue_ = shared_from_this();
  handle.call_ = std::move(call);
  const bool is_small = IsSmall(*handle.call_);
  std::unique_lock lock(mutex_);
  waiting_.push_back(handle.call_);
  ++unfinished_;
  if (!background_.joinable()) background_ = std::thread(&CallQueue::Serve, this);
  if (is_small) looks_left_ = kLooksAfterSmallCall;
  const bool must_wake = is_asleep_ || !is_small;
  lock.unlock();
  if (must_wake) work_came_.notify_one();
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
  work_came_.notify_one();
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
