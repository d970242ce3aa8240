#include "dtensor/tensor/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>

namespace dtensor::cpu {

int AvailableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max<int>(std::thread::hardware_concurrency(), 1);
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_ready_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task) {
  while (std::ssize(threads_) + 1 < std::min<int64_t>(size_, count)) {
    threads_.emplace_back([this] { Serve(); });
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  started_ = finished_ = 0;
  work_ready_.notify_all();
  RunTasks(lock);
  work_done_.wait(lock, [this] { return finished_ == count_; });
}

void ThreadPool::Serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    RunTasks(lock);
    work_ready_.wait(lock, [this] { return stopping_ || started_ < count_; });
  }
}

void ThreadPool::RunTasks(std::unique_lock<std::mutex>& lock) {
  while (started_ < count_) {
    const int64_t index = started_++;
    lock.unlock();
    (*task_)(index);
    lock.lock();
    if (++finished_ == count_) work_done_.notify_one();
  }
}

}  // namespace dtensor::cpu
