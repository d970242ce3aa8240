#include <cstdlib>
#include <future>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "dtensor/collectives/internal/gpu_link.h"
#include "dtensor/collectives/internal/host/host_id.h"
#include "dtensor/collectives/internal/nccl/comms.h"
#include "dtensor/tensor/internal/cuda/cuda_gpu.h"
#include "dtensor/tensor/internal/cuda/runtime.h"
#include "dtensor/tensor/internal/math/math.h"

namespace dtensor::nccl {
namespace {

class NcclLink final : public GpuLink {
 public:
  static std::string Identify(Device gpu) {
    const char* host = std::getenv("NCCL_HOSTID");
    return absl::StrCat(host != nullptr ? host : absl::StrCat(HostId()), "/",
                        cuda::CudaGpu::Of(gpu.index).BusId());
  }

  static std::unique_ptr<GpuLink> Open(Device gpu, std::string_view id, int rank, int size,
                                       std::chrono::milliseconds timeout) {
    Comms::CheckVersion();
    auto link = std::make_unique<NcclLink>(gpu);
    link->Within(timeout, [&] { link->comms_.Open(id, rank, size); });
    return link;
  }

  static float LargestMagnitude(const Tensor& values) {
    const Tensor largest = Tensor::Empty({}, DType::kF32, values.allocator());
    math::Reduce(largest, math::Fold::kMagnitude, values);
    return largest.ToVector<float>().front();
  }

  explicit NcclLink(Device gpu) : gpu_(gpu) {}

  void Send(const Tensor& from, int peer, std::chrono::milliseconds timeout) override {
    Run(Operation::kSend, from, peer, timeout);
  }
  void Receive(const Tensor& to, int peer, std::chrono::milliseconds timeout) override {
    Run(Operation::kReceive, to, peer, timeout);
  }

 private:
  void Run(Operation::Kind kind, const Tensor& tensor, int peer,
           std::chrono::milliseconds timeout) {
    Within(timeout, [&] {
      comms_.Launch(Comms::kWorld, {{.kind = kind, .count = tensor.num_bytes(), .peer = peer}},
                    {tensor.bytes()}, CurrentStream(gpu_));
      StreamMark(Gpu::Of(gpu_), CurrentStream(gpu_)).Wait();
    });
  }

  // Only another thread can free one that waits inside NCCL, or for its kernel.
  void Within(std::chrono::milliseconds timeout, absl::FunctionRef<void()> work) {
    const cuda::DeviceScope scope(gpu_.index);
    std::promise<void> ended;
    std::future<bool> is_late = std::async(std::launch::async, [&, end = ended.get_future()] {
      if (end.wait_for(timeout) == std::future_status::ready) return false;
      comms_.Abort();
      return true;
    });
    absl::Status status;
    try {
      work();
      status = comms_.AsyncError();
    } catch (const Error& error) {
      status = error.status();
    }
    ended.set_value();
    if (is_late.get()) status = absl::UnavailableError("NCCL's peer in the other job is silent");
    if (status.ok()) return;
    comms_.Abort();
    throw Error(absl::UnavailableError(status.message()));
  }

  const Device gpu_;
  Comms comms_;
};

[[maybe_unused]] const bool is_link_installed =
    (GpuLink::driver = {NcclLink::Identify, Comms::MakeId, NcclLink::LargestMagnitude,
                        NcclLink::Open})
        .open != nullptr;

}  // namespace
}  // namespace dtensor::nccl
