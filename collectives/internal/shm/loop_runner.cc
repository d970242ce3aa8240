#include "dtensor/collectives/internal/shm/loop_runner.h"

#include <algorithm>

namespace dtensor::shm {
namespace {

// What all the woven loops write in one turn. It stays in the nearest cache.
constexpr int64_t kTurnBytes = 16 << 10;

}  // namespace

void LoopRunner::Run(const cpu::StridedLoop& loop, Range range, DType dtype) {
  const int64_t tasks =
      std::min<int64_t>(threads_.size(), range.size() * SizeOf(dtype) / kTaskBytes);
  if (tasks <= 1) return loop.Run(range);
  threads_.ParallelFor(tasks, [&](int64_t task) {
    const Range part = EvenPart(range.size(), tasks, task);
    loop.Run({range.begin + part.begin, range.begin + part.end});
  });
}

bool LoopRunner::Weave(const cpu::StridedLoop& loop, int64_t elements, DType dtype) {
  const int64_t bytes = elements * SizeOf(dtype);
  if (bytes < kTaskBytes || !loop.leaves_gaps_in_lines()) return false;
  woven_.push_back({loop, elements, bytes});
  return true;
}

void LoopRunner::RunWoven() {
  if (woven_.empty()) return;
  int64_t bytes = 0;
  for (const Woven& woven : woven_) bytes += woven.bytes;
  const int64_t turns = bytes / std::max<int64_t>(kTurnBytes, std::ssize(woven_) << 10);
  threads_.ParallelFor(threads_.size(), [&](int64_t thread) {
    const Range own = EvenPart(turns, threads_.size(), thread);
    for (int64_t turn = own.begin; turn < own.end; ++turn) {
      for (const Woven& woven : woven_) woven.loop.Run(EvenPart(woven.elements, turns, turn));
    }
  });
  woven_.clear();
}

}  // namespace dtensor::shm
