#include "dtensor/tensor/internal/cuda/host_copier.h"

#include <algorithm>
#include <cstring>

#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::cuda {

Range HostCopier::Ring::Take(int64_t bytes) {
  // The least that a use takes, which bounds the events that a ring holds.
  constexpr int64_t kGrainBytes = 32 << 10;
  bytes = (bytes + kGrainBytes - 1) / kGrainBytes * kGrainBytes;
  const int64_t begin = next + bytes <= kRingBytes ? next : 0;
  const Range place = {begin, begin + bytes};
  const auto overlaps = [&](const Use& use) {
    return use.place.begin < place.end && place.begin < use.place.end;
  };
  // One stream runs them in order, so the newest that is in the way stands for all before it.
  const auto past = std::find_if(uses.rbegin(), uses.rend(), overlaps).base();
  if (past != uses.begin() && !std::prev(past)->done.IsReached()) std::prev(past)->done.Wait();
  uses.erase(uses.begin(), past);
  next = place.end;
  return place;
}

// A ring never makes one stream wait for another, which might be waiting for this thread.
HostCopier::Lease HostCopier::Borrow(CudaStream stream) {
  // A handle won't do: cudaStreamPerThread names another stream in each thread.
  unsigned long long id = 0;
  Check(cudaStreamGetId(stream, &id), "a copy");
  std::unique_ptr<Ring> ring;
  {
    const std::lock_guard lock(mutex_);
    auto found = std::ranges::find(spare_rings_, id, &Ring::stream_id);
    if (found == spare_rings_.end()) {
      found = std::ranges::find_if(spare_rings_, [](const auto& spare) {
        return spare->uses.empty() || spare->uses.back().done.IsReached();
      });
    }
    if (found != spare_rings_.end()) {
      ring = std::move(*found);
      spare_rings_.erase(found);
    }
  }
  if (ring == nullptr) ring = std::make_unique<Ring>(AllocatePinned(kRingBytes));
  ring->stream_id = id;
  return {ring.release(), [this](Ring* lent) {
            const std::lock_guard lock(mutex_);
            spare_rings_.emplace_back(lent);
          }};
}

void HostCopier::Upload(std::byte* to, const void* from, int64_t bytes, CudaStream stream) {
  const Lease ring = Borrow(stream);
  for (int64_t done = 0; done < bytes; done += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, bytes - done);
    const Range place = ring->Take(size);
    std::byte* const pinned = ring->memory + place.begin;
    std::memcpy(pinned, static_cast<const std::byte*>(from) + done, size);
    Check(cudaMemcpyAsync(to + done, pinned, size, cudaMemcpyHostToDevice, stream), "a copy");
    ring->uses.push_back({place, StreamMark(gpu_, stream)});
  }
}

// The stream writes a chunk only after the uploads that read it, so those need no wait.
void HostCopier::Download(std::byte* to, const std::byte* from, int64_t bytes, CudaStream stream,
                          absl::FunctionRef<void()> on_arrival) {
  const Lease ring = Borrow(stream);
  for (int64_t asked = 0, done = 0; done < bytes; done += kChunkBytes) {
    for (; asked < std::min(bytes, done + kRingBytes); asked += kChunkBytes) {
      const Range place = {asked % kRingBytes,
                           asked % kRingBytes + std::min(kChunkBytes, bytes - asked)};
      Check(cudaMemcpyAsync(ring->memory + place.begin, from + asked, place.size(),
                            cudaMemcpyDeviceToHost, stream),
            "a copy");
      ring->uses.push_back({place, StreamMark(gpu_, stream)});
    }
    const int64_t under_way = (asked - done) / kChunkBytes;
    const Range place = ring->uses.end()[-under_way].place;
    ring->uses.end()[-under_way].done.Wait();
    ring->uses.erase(ring->uses.begin(), ring->uses.end() - under_way + 1);
    on_arrival();
    std::memcpy(to + done, ring->memory + place.begin, place.size());
  }
  ring->next = 0;
}

}  // namespace dtensor::cuda
