#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace dtensor {

// The number of cores that this process may run on.
int AvailableCores();

// One rank's compute threads. The caller is one of them, and the others start when first needed.
// They spin briefly before they sleep, since a model's next kernel is seldom far off.
class ThreadPool {
 public:
  explicit ThreadPool(int size) : size_(size) {}
  ~ThreadPool();

  int size() const { return size_; }

  // Calls task(0) to task(count - 1), and returns when all have finished. One caller at a time.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task);

 private:
  static constexpr int kStopping = -1;

  void Serve();
  void RunTasks();

  const int size_;
  std::vector<std::thread> threads_;
  // A thread reads these two only while it holds a task.
  const absl::FunctionRef<void(int64_t)>* task_ = nullptr;
  int count_ = 0;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
};

}  // namespace dtensor
