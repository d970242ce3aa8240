#include "dtensor/collectives/internal/shm/arena.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"

namespace dtensor::shm {

Arena::Arena(std::shared_ptr<Segment> segment, int rank) : segment_(std::move(segment)) {
  AddFree(segment_->ArenaOf(rank));
}

absl::StatusOr<std::byte*> Arena::Acquire(int64_t bytes) {
  const int64_t alignment = AlignmentFor(bytes);
  const auto start_in = [&](int64_t begin) {
    return (begin + alignment - 1) / alignment * alignment;
  };
  auto fit = free_by_size_.lower_bound({bytes, 0});
  if (fit != free_by_size_.end() && start_in(fit->second) + bytes > fit->second + fit->first)
    fit = free_by_size_.lower_bound({bytes + alignment, 0});
  if (fit == free_by_size_.end() || acquired_bytes_ + bytes > PhysicalMemoryBytes()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("out of memory: can't add ", FormatBytes(bytes), " to the ",
                     FormatBytes(acquired_bytes_), " of this rank's arena"));
  }
  const Range range{fit->second, fit->second + fit->first};
  RemoveFree(range);
  const int64_t start = start_in(range.begin);
  for (const Range rest : {Range{range.begin, start}, Range{start + bytes, range.end}}) {
    if (!rest.empty()) AddFree(rest);
  }
  acquired_bytes_ += bytes;
  return segment_->At(start);
}

void Arena::Release(std::byte* data, int64_t bytes) {
  acquired_bytes_ -= bytes;
  const Range released{segment_->OffsetOf(data), segment_->OffsetOf(data) + bytes};
  Range merged = released;
  if (const auto next = free_end_by_begin_.find(merged.end); next != free_end_by_begin_.end()) {
    merged.end = next->second;
    RemoveFree({next->first, next->second});
  }
  if (const auto after = free_end_by_begin_.lower_bound(merged.begin);
      after != free_end_by_begin_.begin() && std::prev(after)->second == merged.begin) {
    merged.begin = std::prev(after)->first;
    RemoveFree({merged.begin, released.begin});
  }
  AddFree(merged);
  if (getpid() != owner_) return;
  // A page that the block shared with a free neighbour is now free too.
  constexpr int64_t kLargestPage = 64 << 10;
  segment_->Discard({std::max(merged.begin, released.begin - kLargestPage),
                     std::min(merged.end, released.end + kLargestPage)});
}

void Arena::AddFree(Range range) {
  free_end_by_begin_.emplace(range.begin, range.end);
  free_by_size_.emplace(range.size(), range.begin);
}

void Arena::RemoveFree(Range range) {
  free_end_by_begin_.erase(range.begin);
  free_by_size_.erase({range.size(), range.begin});
}

}  // namespace dtensor::shm
