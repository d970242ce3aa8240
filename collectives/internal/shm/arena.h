#pragma once

#include <unistd.h>

#include <map>
#include <memory>
#include <set>
#include <utility>

#include "dtensor/collectives/internal/host/segment.h"
#include "dtensor/tensor/internal/pool_allocator.h"

namespace dtensor::shm {

// Hands out one rank's part of the segment, best fit first. Only that rank keeps the books.
class Arena final : public MemorySource {
 public:
  Arena(std::shared_ptr<Segment> segment, int rank);

  absl::StatusOr<std::byte*> Acquire(int64_t bytes) override;
  void Release(std::byte* data, int64_t bytes) override;

 private:
  void AddFree(Range range);
  void RemoveFree(Range range);

  const std::shared_ptr<Segment> segment_;
  // A forked child shares the pages, but must not discard them under its parent.
  const pid_t owner_ = getpid();
  int64_t acquired_bytes_ = 0;
  std::map<int64_t, int64_t> free_end_by_begin_;
  std::set<std::pair<int64_t, int64_t>> free_by_size_;  // Size, then begin.
};

}  // namespace dtensor::shm
