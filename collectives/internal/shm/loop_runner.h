#pragma once

#include <cstdint>
#include <vector>

#include "dtensor/base/internal/thread_pool.h"
#include "dtensor/tensor/internal/cpu/strided_loop.h"

namespace dtensor::shm {

// Runs a phase's copies and reductions on the rank's threads.
class LoopRunner {
 public:
  // Less than this isn't worth waking a thread for, and more would leave rings unattended.
  static constexpr int64_t kTaskBytes = 256 << 10;

  explicit LoopRunner(int threads) : threads_(threads) {}

  int threads() const { return threads_.size(); }
  void Run(const cpu::StridedLoop& loop, Range range, DType dtype);

  // Large loops that each write a part of the same cache lines are put aside, and run by turns.
  // Returns whether this is one.
  bool Weave(const cpu::StridedLoop& loop, int64_t elements, DType dtype);
  bool has_woven() const { return !woven_.empty(); }
  void RunWoven();
  void DropWoven() { woven_.clear(); }

 private:
  struct Woven {
    cpu::StridedLoop loop;
    int64_t elements;
    int64_t bytes;
  };

  ThreadPool threads_;
  std::vector<Woven> woven_;
};

}  // namespace dtensor::shm
