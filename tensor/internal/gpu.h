#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/tensor/stream.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor {

namespace math {
struct AttentionLaunch;
struct Launch;
}  // namespace math

// What the rest of the library asks of one GPU. tensor/internal/cuda implements it, and installs
// itself where it is linked, so nothing else depends on CUDA. Thread-safe. Methods throw Error.
class Gpu {
 public:
  using Event = CUevent_st*;

  struct Driver {
    // Fails, with the reason, if there is none.
    absl::StatusOr<int> (*count)();
    Gpu& (*open)(int index);
  };

  static void Install(Driver driver);
  // How many are visible, or why there are none.
  static absl::StatusOr<int> Count();
  // Whether Count or Of has started CUDA, which a forked process can then not use.
  static bool IsStarted();
  static Gpu& Of(Device device);

  virtual Allocator& allocator() = 0;

  // These three are ordered on the current stream. At least one side of a copy is on this GPU, and
  // the two don't overlap. A copy to the host waits; one from the host has read it on return.
  virtual void Copy(const Tensor& to, const Tensor& from) = 0;
  virtual void Fill(const Tensor& tensor, Scalar value) = 0;
  // As Tensor::To, between contiguous tensors on this GPU.
  virtual void Convert(const Tensor& to, const Tensor& from) = 0;

  // The maths of tensor/internal/math, on the current stream too. `tensors` are those of the
  // launch.
  virtual void Run(const math::Launch& launch, absl::Span<const Tensor* const> tensors) = 0;
  // See math::Batch.
  virtual void RunAll(const std::vector<math::Launch>& launches,
                      absl::Span<const Storage> storages) = 0;
  virtual void Attend(const math::AttentionLaunch& launch,
                      absl::Span<const Tensor* const> tensors) = 0;

  struct Product {
    bool accumulates = false;
    // The rest is for float8. One scale each, or undefined.
    Tensor inverse_scale_a = {};
    Tensor inverse_scale_b = {};
    bool fast_accumulation = false;
  };
  // For 3-D tensors that aren't empty, whose rows or columns are contiguous; in `out`, the rows.
  // Float8 factors have dims that are multiples of 16, and are contiguous along the summed one.
  // Returns false, having done nothing, if cuBLASLt has no algorithm for them.
  virtual bool Multiply(const Tensor& out, const Tensor& a, const Tensor& b,
                        const Product& options) = 0;

  // Zeros in the host's memory, as a tensor that this GPU's kernels can write. It is never freed.
  virtual Tensor AllocateMapped(int64_t i64_count) = 0;
  // Work may leave garbage, and no error on its stream, as when it is aborted. So while a guard is
  // set, a copy to the host fails if the guard does. An empty one removes the owner's.
  virtual void SetGuard(const void* owner, std::function<absl::Status()> guard) = 0;
  // OK if it has none.
  virtual absl::Status CheckGuard(const void* owner) = 0;

  // Says that work enqueued on `stream` so far may use `storage`, which must not be freed under it.
  virtual void NoteUse(const Storage& storage, CudaStream stream) = 0;
  // Orders the owner's reuse of `block` after the uses noted. Never throws.
  virtual void OrderRelease(Allocator::Block& block) = 0;

 protected:
  friend class StreamMark;
  ~Gpu() = default;

  virtual Event Record(CudaStream stream) = 0;
  virtual void Await(Event event, CudaStream stream) = 0;
  virtual bool IsReached(Event event) = 0;
  virtual void Synchronize(Event event) = 0;
  virtual void Recycle(Event event) = 0;
};

// The point that a stream's work has been enqueued up to. An empty mark is always reached.
class StreamMark {
 public:
  StreamMark() = default;
  StreamMark(Gpu& gpu, CudaStream stream) : gpu_(&gpu), event_(gpu.Record(stream)) {}
  StreamMark(StreamMark&& other) noexcept
      : gpu_(std::exchange(other.gpu_, nullptr)), event_(other.event_) {}
  StreamMark& operator=(StreamMark&& other) noexcept {
    std::swap(gpu_, other.gpu_);
    std::swap(event_, other.event_);
    return *this;
  }
  ~StreamMark() {
    if (gpu_ != nullptr) gpu_->Recycle(event_);
  }

  explicit operator bool() const { return gpu_ != nullptr; }
  // Makes later work on `stream` wait for this point. The host doesn't wait.
  void Precede(CudaStream stream) const {
    if (gpu_ != nullptr) gpu_->Await(event_, stream);
  }
  bool IsReached() const { return gpu_ == nullptr || gpu_->IsReached(event_); }
  void Wait() const {
    if (gpu_ != nullptr) gpu_->Synchronize(event_);
  }

 private:
  Gpu* gpu_ = nullptr;
  Gpu::Event event_ = nullptr;
};

}  // namespace dtensor
