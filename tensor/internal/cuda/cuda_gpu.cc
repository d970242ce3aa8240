#include "dtensor/tensor/internal/cuda/cuda_gpu.h"

#include "absl/strings/str_cat.h"
#include "dtensor/tensor/internal/cpu/convert.h"
#include "dtensor/tensor/internal/cuda/attention_kernels.h"
#include "dtensor/tensor/internal/cuda/batch.h"
#include "dtensor/tensor/internal/cuda/blas.h"
#include "dtensor/tensor/internal/cuda/kernels.h"
#include "dtensor/tensor/internal/cuda/math_dispatch.h"
#include "dtensor/tensor/internal/cuda/math_kernels.h"
#include "dtensor/tensor/internal/cuda/runtime.h"

namespace dtensor::cuda {
namespace {

absl::StatusOr<int> CountGpus() {
  static const auto* const counted = new absl::StatusOr<int>([]() -> absl::StatusOr<int> {
    int count = 0;
    const cudaError_t code = cudaGetDeviceCount(&count);
    if (code == cudaSuccess && count > 0) return count;
    cudaGetLastError();
    return absl::UnavailableError(
        absl::StrCat("there is no GPU (",
                     cudaGetErrorString(code == cudaSuccess ? cudaErrorNoDevice : code), ")"));
  }());
  return *counted;
}

Gpu& Open(int index) {
  static std::mutex mutex;
  static auto* const opened = new std::vector<std::atomic<CudaGpu*>>(*CountGpus());
  std::atomic<CudaGpu*>& gpu = (*opened)[index];
  if (gpu == nullptr) {
    const std::lock_guard lock(mutex);
    if (gpu == nullptr) gpu = new CudaGpu(index);
  }
  return *gpu;
}

[[maybe_unused]] const bool is_installed = (Gpu::Install({CountGpus, Open}), true);

// Null if there is none.
template <typename T>
T* TakeSpare(std::mutex& mutex, std::vector<T*>& spares) {
  const std::lock_guard lock(mutex);
  if (spares.empty()) return nullptr;
  T* spare = spares.back();
  spares.pop_back();
  return spare;
}

}  // namespace

CudaGpu::CudaGpu(int index)
    : device_(Device::Cuda(index)), pool_(std::make_shared<StreamOrderedPool>(index)) {
  const DeviceScope scope(index);
  Check(LoadKernels(), "loading the kernels, which need compute capability 8.0");
  Check(LoadMathKernels(), "loading the kernels");
  Check(LoadAttentionKernels(), "loading the kernels");
}

void CudaGpu::Copy(const Tensor& to, const Tensor& from) {
  if (to.num_elements() == 0) return;
  if (to.device() != from.device()) {
    // Between two GPUs, the host is the one way that needs no access to a peer's pool.
    const bool has_two_gpus = !to.device().is_cpu() && !from.device().is_cpu();
    return CopyAcrossBus(to, has_two_gpus ? from.To(Device::Cpu()) : from);
  }
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  if (to.is_contiguous() && from.is_contiguous()) {
    Check(
        cudaMemcpyAsync(to.bytes(), from.bytes(), to.num_bytes(), cudaMemcpyDeviceToDevice, stream),
        "a copy");
  } else {
    LaunchCopy(to.dtype(), to.shape(), to.bytes(), to.strides(), from.bytes(), from.strides(),
               stream);
  }
  NoteUse(to.storage(), stream);
  NoteUse(from.storage(), stream);
}

void CudaGpu::CopyAcrossBus(const Tensor& to, const Tensor& from) {
  if (!from.is_contiguous()) return CopyAcrossBus(to, from.Clone(AllocatorOf(from.device())));
  if (!to.is_contiguous()) return to.CopyFrom(from.Clone(AllocatorOf(to.device())));
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  if (to.device().is_cpu())
    return copier_.Download(to.bytes(), from.bytes(), to.num_bytes(), stream, [&] {
      const std::lock_guard lock(mutex_);
      for (const auto& [owner, guard] : guards_) OrThrow(guard());
    });
  copier_.Upload(to.bytes(), from.bytes(), to.num_bytes(), stream);
  NoteUse(to.storage(), stream);
}

void CudaGpu::Fill(const Tensor& tensor, Scalar value) {
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  LaunchFill(tensor.dtype(), tensor.shape(), tensor.bytes(), tensor.strides(), value, stream);
  NoteUse(tensor.storage(), stream);
}

void CudaGpu::Convert(const Tensor& to, const Tensor& from) {
  if (to.num_elements() == 0) return;
  const auto row_of = [](const Tensor& x) {
    return math::Operand{.address = reinterpret_cast<int64_t>(x.bytes()),
                         .step = SizeOf(x.dtype()),
                         .depth = 1,
                         .element = static_cast<math::Element>(x.dtype())};
  };
  // Map is faster, and works in f32.
  const bool is_map = cpu::FitsInFloat(to.dtype()) && cpu::FitsInFloat(from.dtype());
  const math::Operand unused = {.element = math::Element::kCounter};
  Run({.kernel = is_map ? math::Kernel::kMap : math::Kernel::kConvert,
       .function = math::Function::kCopy,
       .operand_count = 4,
       .length = to.num_elements(),
       .tasks_per_row = 1,
       .tasks = 1,
       .operands = {row_of(to), row_of(from), unused, unused}},
      {&to, &from});
}

void CudaGpu::Run(const math::Launch& launch, absl::Span<const Tensor* const> tensors) {
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  DispatchMath(launch, stream);
  for (const Tensor* tensor : tensors) NoteUse(tensor->storage(), stream);
}

void CudaGpu::RunAll(const std::vector<math::Launch>& launches,
                     absl::Span<const Storage> storages) {
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  std::vector<Storage> tables;
  const auto upload = [&](const void* data, int64_t bytes) {
    std::byte* const table = tables.emplace_back(OrThrow(pool_->Allocate(bytes))).data();
    copier_.Upload(table, data, bytes, stream);
    return table;
  };
  DispatchMathLists(launches, upload, stream);
  for (const Storage& storage : storages) NoteUse(storage, stream);
}

void CudaGpu::Attend(const math::AttentionLaunch& launch, absl::Span<const Tensor* const> tensors) {
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  Check(LaunchAttention(launch, stream), "launching a kernel");
  for (const Tensor* tensor : tensors) NoteUse(tensor->storage(), stream);
}

bool CudaGpu::Multiply(const Tensor& out, const Tensor& a, const Tensor& b,
                       const Product& options) {
  const DeviceScope scope(device_.index);
  CudaStream stream = CurrentStream(device_);
  if (!MultiplyWithBlas(out, a, b, options, stream)) return false;
  for (const Tensor* tensor : {&out, &a, &b, &options.inverse_scale_a, &options.inverse_scale_b}) {
    if (tensor->defined()) NoteUse(tensor->storage(), stream);
  }
  return true;
}

void CudaGpu::NoteUse(const Storage& storage, CudaStream stream) {
  Allocator::Block& block = *storage.block();
  if (block.stream == stream || (block.allocator == nullptr && !block.release)) return;
  const std::lock_guard lock(uses_mutex_);
  // One event stands for all the uses, so the new one must follow the old.
  if (block.other_uses != nullptr) Await(block.other_uses, stream);
  if (Event old = std::exchange(block.other_uses, Record(stream))) Recycle(old);
}

void CudaGpu::OrderRelease(Allocator::Block& block) {
  try {
    block.stream ? Await(block.other_uses, *block.stream) : Synchronize(block.other_uses);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed GPU runs nothing more.
  }
  Recycle(std::exchange(block.other_uses, nullptr));
}

std::string CudaGpu::BusId() const {
  char id[32] = {};
  Check(cudaDeviceGetPCIBusId(id, sizeof(id) - 1, device_.index), "identifying a GPU");
  return id;
}

CudaStream CudaGpu::TakeStream() {
  CudaStream stream = TakeSpare(mutex_, spare_streams_);
  if (stream != nullptr) return stream;
  const DeviceScope scope(device_.index);
  int lowest = 0;
  int highest = 0;
  Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "making a stream");
  Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "making a stream");
  return stream;
}

void CudaGpu::ReturnStream(CudaStream stream) {
  const std::lock_guard lock(mutex_);
  spare_streams_.push_back(stream);
}

Tensor CudaGpu::AllocateMapped(int64_t i64_count) {
  const DeviceScope scope(device_.index);
  auto* const words = reinterpret_cast<int64_t*>(AllocatePinned(i64_count * SizeOf(DType::kI64)));
  std::fill_n(words, i64_count, 0);
  return OrThrow(Tensor::Borrow(words, {i64_count}, DType::kI64, {.device = device_}));
}

absl::Status CudaGpu::CheckGuard(const void* owner) {
  const std::lock_guard lock(mutex_);
  const auto found = guards_.find(owner);
  return found != guards_.end() ? found->second() : absl::OkStatus();
}

void CudaGpu::SetGuard(const void* owner, std::function<absl::Status()> guard) {
  const std::lock_guard lock(mutex_);
  guards_.erase(owner);
  if (guard) guards_.emplace(owner, std::move(guard));
}

Gpu::Event CudaGpu::Record(CudaStream stream) {
  const DeviceScope scope(device_.index);
  Event event = TakeSpare(mutex_, spare_events_);
  if (event == nullptr) {
    Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  }
  Check(cudaEventRecord(event, stream), "recording an event");
  return event;
}

void CudaGpu::Await(Event event, CudaStream stream) {
  const DeviceScope scope(device_.index);
  Check(cudaStreamWaitEvent(stream, event, cudaEventWaitDefault), "ordering two streams");
}

bool CudaGpu::IsReached(Event event) {
  const DeviceScope scope(device_.index);
  const cudaError_t code = cudaEventQuery(event);
  if (code == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  Check(code, "the work of a stream");
  return true;
}

void CudaGpu::Synchronize(Event event) {
  const DeviceScope scope(device_.index);
  Check(cudaEventSynchronize(event), "the work of a stream");
}

// A wait refers to the record before it, so an event can be recorded again at once.
void CudaGpu::Recycle(Event event) {
  const std::lock_guard lock(mutex_);
  spare_events_.push_back(event);
}

}  // namespace dtensor::cuda
