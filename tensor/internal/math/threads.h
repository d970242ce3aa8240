#pragma once

#include <utility>

#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/tensor/box.h"

namespace dtensor::math {

// While it lives, this thread's CPU maths is shared among `pool`.
class ThreadScope {
 public:
  explicit ThreadScope(ThreadPool& pool)
      : outer_(std::exchange(current_, pool.size() > 1 ? &pool : nullptr)) {}
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope() { current_ = outer_; }

  // Null if this thread works alone.
  static ThreadPool* Current() { return current_; }

  // Calls `run` on even parts of `count` tasks, on at most `most_threads` threads.
  template <typename Run>
  static void Share(int64_t count, int64_t most_threads, Run run) {
    const int64_t parts =
        std::min<int64_t>(current_ != nullptr ? current_->size() : 1, most_threads);
    if (parts <= 1) return run(Range{0, count});
    current_->ParallelFor(parts, [&](int64_t part) { run(EvenPart(count, parts, part)); });
  }

 private:
  static inline thread_local ThreadPool* current_ = nullptr;
  ThreadPool* const outer_;
};

}  // namespace dtensor::math
