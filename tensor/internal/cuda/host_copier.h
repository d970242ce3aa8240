#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::cuda {

// Copies between the host and one GPU, which must be the current one, through rings of pinned
// memory: the host fills or empties one chunk while others cross the bus. Thread-safe. Methods
// throw Error.
class HostCopier {
 public:
  static constexpr int64_t kChunkBytes = 2 << 20;
  static constexpr int64_t kRingBytes = 4 * kChunkBytes;

  explicit HostCopier(Gpu& gpu) : gpu_(gpu) {}

  // It has read `from` on return. It waits only while this stream's earlier uploads fill a ring.
  void Upload(std::byte* to, const void* from, int64_t bytes, CudaStream stream);
  // `on_arrival` runs after each chunk has reached the host, and before it is written to `to`.
  void Download(std::byte* to, const std::byte* from, int64_t bytes, CudaStream stream,
                absl::FunctionRef<void()> on_arrival);

 private:
  struct Ring {
    struct Use {
      Range place;
      StreamMark done;
    };

    // The next `bytes`, once the uploads from there are done.
    Range Take(int64_t bytes);

    std::byte* memory;
    // Of all its uses, which are listed oldest first.
    uint64_t stream_id = 0;
    std::deque<Use> uses = {};
    int64_t next = 0;
  };
  using Lease = std::unique_ptr<Ring, std::function<void(Ring*)>>;

  Lease Borrow(CudaStream stream);

  Gpu& gpu_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Ring>> spare_rings_;
};

}  // namespace dtensor::cuda
