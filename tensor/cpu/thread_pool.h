#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace dtensor::cpu {

// The number of cores that this process may run on.
int AvailableCores();

// One rank's compute threads. The caller is one of them, and the others start when first needed.
class ThreadPool {
 public:
  explicit ThreadPool(int size) : size_(size) {}
  ~ThreadPool();

  int size() const { return size_; }

  // Calls task(0) to task(count - 1), and returns when all have finished. One caller at a time.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task);

 private:
  void Serve();
  void RunTasks(std::unique_lock<std::mutex>& lock);

  const int size_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable work_done_;
  const absl::FunctionRef<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  bool stopping_ = false;
};

}  // namespace dtensor::cpu
