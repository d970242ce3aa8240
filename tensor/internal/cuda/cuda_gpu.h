#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "dtensor/tensor/internal/cuda/host_copier.h"
#include "dtensor/tensor/internal/cuda/stream_pool.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::cuda {

// There is one for each GPU in use, and it is never destroyed, since static tensors may outlive it.
class CudaGpu final : public Gpu {
 public:
  static CudaGpu& Of(int index) { return static_cast<CudaGpu&>(Gpu::Of(Device::Cuda(index))); }
  explicit CudaGpu(int index);

  StreamOrderedPool& allocator() override { return *pool_; }
  void Copy(const Tensor& to, const Tensor& from) override;
  void Fill(const Tensor& tensor, Scalar value) override;
  void Convert(const Tensor& to, const Tensor& from) override;
  void Run(const math::Launch& launch, absl::Span<const Tensor* const> tensors) override;
  void RunAll(const std::vector<math::Launch>& launches,
              absl::Span<const Storage> storages) override;
  void Attend(const math::AttentionLaunch& launch,
              absl::Span<const Tensor* const> tensors) override;
  bool Multiply(const Tensor& out, const Tensor& a, const Tensor& b,
                const Product& options) override;
  Tensor AllocateMapped(int64_t i64_count) override;
  void SetGuard(const void* owner, std::function<absl::Status()> guard) override;
  absl::Status CheckGuard(const void* owner) override;
  void NoteUse(const Storage& storage, CudaStream stream) override;
  void OrderRelease(Allocator::Block& block) override;

  // The same for one GPU in every process.
  std::string BusId() const;

  // A stream of high priority. It is lent and never destroyed, since memory is freed in its order.
  CudaStream TakeStream();
  void ReturnStream(CudaStream stream);

 private:
  Event Record(CudaStream stream) override;
  void Await(Event event, CudaStream stream) override;
  bool IsReached(Event event) override;
  void Synchronize(Event event) override;
  void Recycle(Event event) override;

  void CopyAcrossBus(const Tensor& to, const Tensor& from);

  const Device device_;
  const std::shared_ptr<StreamOrderedPool> pool_;
  HostCopier copier_{*this};
  // Held over a block's `other_uses`, and taken before `mutex_`.
  std::mutex uses_mutex_;
  std::mutex mutex_;
  std::vector<Event> spare_events_;
  std::vector<CudaStream> spare_streams_;
  std::map<const void*, std::function<absl::Status()>> guards_;
};

}  // namespace dtensor::cuda
