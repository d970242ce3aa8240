#pragma once

#include "absl/types/span.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {

// Ties one call, which runs on the communication stream, to the caller's streams. On the CPU it
// does nothing. Methods throw Error.
class GpuOrder {
 public:
  // On the caller's thread, when it makes the call.
  void Issue(Device device) {
    if (device.is_cpu()) return;
    device_ = device;
    issued_ = StreamMark(Gpu::Of(device), CurrentStream(device));
  }

  // Around the call's work, on whichever thread enqueues it.
  void Begin(CudaStream stream) const { issued_.Precede(stream); }
  void End(CudaStream stream) {
    if (issued_) ended_ = StreamMark(Gpu::Of(device_), stream);
  }

  const StreamMark& ended() const { return ended_; }

  // On the caller's thread, before it lets go of the tensors.
  void Complete(absl::Span<const Tensor> inputs, absl::Span<const Tensor> outputs) const {
    if (!ended_) return;
    CudaStream stream = CurrentStream(device_);
    ended_.Precede(stream);
    Gpu& gpu = Gpu::Of(device_);
    for (const absl::Span<const Tensor> tensors : {inputs, outputs}) {
      for (const Tensor& tensor : tensors) {
        if (tensor.device() == device_) gpu.NoteUse(tensor.storage(), stream);
      }
    }
  }

 private:
  Device device_;
  StreamMark issued_;
  StreamMark ended_;
};

}  // namespace dtensor
