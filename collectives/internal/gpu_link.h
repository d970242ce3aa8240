#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>

#include "dtensor/tensor/tensor.h"

namespace dtensor {

// Messages between the GPUs of ranks that share no world. The nccl backend installs it where it is
// linked. A call waits for its peer, and at its timeout aborts the link, leaving nothing on the
// GPU. Methods throw Error, which is Unavailable unless NCCL itself is missing.
class GpuLink {
 public:
  struct Driver {
    // Equal for two ranks that NCCL refuses to join.
    std::string (*identify)(Device gpu);
    std::string (*make_id)();
    // Of a tensor on a GPU, for range checks. It is here so that only GPU programs link the maths.
    float (*largest_magnitude)(const Tensor& values);
    // Collective over the `size` ranks that have the id.
    std::unique_ptr<GpuLink> (*open)(Device gpu, std::string_view id, int rank, int size,
                                     std::chrono::milliseconds timeout);
  };
  // All null without NCCL.
  static inline constinit Driver driver = {};

  virtual ~GpuLink() = default;

  // For contiguous tensors, on the current stream. A send that was aborted may still be received,
  // as garbage, so the receiver must learn in another way that it ended well.
  virtual void Send(const Tensor& from, int peer, std::chrono::milliseconds timeout) = 0;
  virtual void Receive(const Tensor& to, int peer, std::chrono::milliseconds timeout) = 0;
};

}  // namespace dtensor
