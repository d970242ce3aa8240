#include "dtensor/dtensor/internal/prefetcher.h"

#include <algorithm>

#include "dtensor/dtensor/internal/cause.h"

namespace dtensor {
namespace {

// Smaller gathers share their waits with those that follow.
constexpr int64_t kLeastGatheredBytes = int64_t{1} << 20;

// On the layout's first rank, so that all ranks count alike. Never 0.
int64_t GatheredBytes(const Prefetcher::Gather& gather) {
  const BoundLayout to = OrThrow(BoundLayout::Create(gather.to, gather.shards.shape()));
  return std::max<int64_t>(
      1, NumElements(to.LocalShape(gather.to.ranks().front())) * SizeOf(gather.shards.dtype()));
}

}  // namespace

DTensor Prefetcher::Next(World& world, Sequence sequence) {
  const int64_t window = world.options().overlap_bytes;
  const int64_t least_bytes = std::clamp<int64_t>(window, 1, kLeastGatheredBytes);
  while ((sizes_.empty() || bytes_started_ - sizes_.front() < window) &&
         StartBatch(least_bytes, sequence)) {
  }
  Batch& batch = batches_.at(0);
  if (batch.moving) {
    const std::vector<DTensor> results = OrThrow(batch.moving->Wait());
    batch.arrived.assign(results.begin(), results.end());
    batch.moving.reset();
  }
  DTensor result = std::move(batch.arrived.front());
  batch.arrived.pop_front();
  if (batch.arrived.empty()) batches_.pop_front();
  bytes_started_ -= sizes_.front();
  sizes_.pop_front();
  ++position_;
  return result;
}

bool Prefetcher::StartBatch(int64_t least_bytes, Sequence sequence) {
  std::vector<DTensor> shards;
  std::vector<Layout> layouts;
  std::vector<int64_t> sizes;
  std::string names;
  int64_t bytes = 0;
  while (bytes < least_bytes) {
    std::optional<Gather> gather = sequence(position_ + sizes_.size() + sizes.size());
    if (!gather) break;
    bytes += sizes.emplace_back(GatheredBytes(*gather));
    shards.push_back(std::move(gather->shards));
    layouts.push_back(std::move(gather->to));
    AppendName(names, gather->name);
  }
  if (shards.empty()) return false;
  const ScopedValue subject(Cause::Current().subject, names);
  batches_.push_back({RedistributeAsync(shards, layouts)});
  sizes_.insert(sizes_.end(), sizes.begin(), sizes.end());
  bytes_started_ += bytes;
  return true;
}

}  // namespace dtensor
