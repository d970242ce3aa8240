#pragma once

#include <utility>

#include "dtensor/base/internal/thread_pool.h"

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

 private:
  static inline thread_local ThreadPool* current_ = nullptr;
  ThreadPool* const outer_;
};

}  // namespace dtensor::math
