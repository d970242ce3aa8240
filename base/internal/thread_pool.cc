#include "dtensor/base/internal/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "dtensor/base/internal/relax.h"

namespace dtensor {
namespace {

// Returns the word's next value.
int AwaitChange(const std::atomic<int>& word, int old) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (word == old && std::chrono::steady_clock::now() < end) Relax();
  word.wait(old);
  return word;
}

}  // namespace

int AvailableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max<int>(std::thread::hardware_concurrency(), 1);
}

ThreadPool::~ThreadPool() {
  unclaimed_ = kStopping;
  unclaimed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task) {
  while (std::ssize(threads_) + 1 < std::min<int64_t>(size_, count)) {
    threads_.emplace_back([this] { Serve(); });
  }
  task_ = &task;
  unclaimed_ = unfinished_ = count_ = static_cast<int>(count);
  unclaimed_.notify_all();
  RunTasks();
  for (int left = unfinished_; left != 0;) left = AwaitChange(unfinished_, left);
}

void ThreadPool::Serve() {
  while (AwaitChange(unclaimed_, 0) != kStopping) RunTasks();
}

void ThreadPool::RunTasks() {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    (*task_)(count_ - left);
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace dtensor
