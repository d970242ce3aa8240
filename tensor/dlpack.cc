#include "dtensor/tensor/dlpack.h"

#include <dlpack/dlpack.h>

#include "dtensor/base/status_util.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {
namespace {

DLDataType DataTypeOf(DType dtype) {
  // In the order of DType.
  constexpr uint8_t kCodes[] = {kDLFloat,         kDLFloat,       kDLFloat, kDLBfloat,
                                kDLFloat8_e4m3fn, kDLFloat8_e5m2, kDLInt,   kDLInt,
                                kDLInt,           kDLInt,         kDLUInt,  kDLBool};
  return {kCodes[static_cast<int>(dtype)], static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

absl::StatusOr<DType> DTypeFrom(DLDataType type) {
  for (const DType dtype : kAllDTypes) {
    const DLDataType known = DataTypeOf(dtype);
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return dtype;
  }
  return Invalid("DLPack type code ", +type.code, " with ", +type.bits, " bits and ", type.lanes,
                 " lanes is not a dtype; convert the tensor first");
}

absl::StatusOr<Device> DeviceFrom(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::Cpu();
  if (device.device_type == kDLCUDA) return Device::Cuda(device.device_id);
  return Invalid("DLPack device type ", static_cast<int>(device.device_type),
                 " is neither CPU nor CUDA; move the tensor first");
}

// As -1 in Python's __dlpack__.
bool MeansNoOrder(std::optional<CudaStream> stream) {
  return stream && reinterpret_cast<intptr_t>(*stream) == -1;
}

void OrderStreams(Device device, CudaStream earlier, CudaStream later) {
  if (earlier != later) StreamMark(Gpu::Of(device), earlier).Precede(later);
}

template <typename Managed>
Managed* Export(const Tensor& tensor, std::optional<CudaStream> consumer) {
  struct Owner {
    ~Owner() {
      try {
        if (consumer) Gpu::Of(tensor.device()).NoteUse(tensor.storage(), *consumer);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed GPU runs nothing more.
      }
    }

    Tensor tensor;
    std::optional<CudaStream> consumer;
    Managed managed;
  };
  if (tensor.device().is_cpu() || MeansNoOrder(consumer)) {
    consumer.reset();
  } else {
    consumer = consumer.value_or(CurrentStream(tensor.device()));
    OrderStreams(tensor.device(), CurrentStream(tensor.device()), *consumer);
  }
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below.
  auto* owner = new Owner{tensor, consumer, {}};
  owner->managed.manager_ctx = owner;
  owner->managed.deleter = [](Managed* self) { delete static_cast<Owner*>(self->manager_ctx); };
  owner->managed.dl_tensor = {
      .data = tensor.num_elements() > 0 ? tensor.bytes() : nullptr,
      .device = {tensor.device().is_cpu() ? kDLCPU : kDLCUDA, tensor.device().index},
      .ndim = tensor.ndim(),
      .dtype = DataTypeOf(tensor.dtype()),
      .shape = const_cast<int64_t*>(owner->tensor.shape().data()),
      .strides = const_cast<int64_t*>(owner->tensor.strides().data()),
      .byte_offset = 0,
  };
  return &owner->managed;
}

absl::StatusOr<Tensor> View(const DLTensor& source, std::optional<CudaStream> producer,
                            std::function<void()> release) {
  if (source.ndim < 0 || (source.ndim > 0 && source.shape == nullptr)) {
    return Invalid("the DLPack tensor has no valid shape");
  }
  DT_ASSIGN_OR_RETURN(const DType dtype, DTypeFrom(source.dtype));
  Tensor::BorrowOptions options{.release = std::move(release)};
  DT_ASSIGN_OR_RETURN(options.device, DeviceFrom(source.device));
  if (source.strides != nullptr) {
    options.strides.assign(source.strides, source.strides + source.ndim);
  }
  if (MeansNoOrder(producer)) producer.reset();
  if (producer && !options.device.is_cpu()) {
    try {
      OrderStreams(options.device, *producer, CurrentStream(options.device));
    } catch (const Error& error) {
      return error.status();
    }
  }
  auto* data = static_cast<std::byte*>(source.data);
  DT_ASSIGN_OR_RETURN(
      Tensor tensor,
      Tensor::Borrow(data != nullptr ? data + source.byte_offset : nullptr,
                     DimsView(source.shape, source.ndim), dtype, std::move(options)));
  tensor.storage().block()->stream = producer;
  return tensor;
}

template <typename Managed>
std::function<void()> DeleterOf(Managed* managed) {
  return [managed] {
    if (managed->deleter != nullptr) managed->deleter(managed);
  };
}

}  // namespace

DLManagedTensorVersioned* ToDLPack(const Tensor& tensor, std::optional<CudaStream> consumer) {
  auto* managed = Export<DLManagedTensorVersioned>(tensor, consumer);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}

DLManagedTensor* ToLegacyDLPack(const Tensor& tensor, std::optional<CudaStream> consumer) {
  return Export<DLManagedTensor>(tensor, consumer);
}

absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* managed,
                                  std::optional<CudaStream> producer) {
  if (managed == nullptr) return Invalid("the DLPack tensor is null");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    return Invalid("DLPack version ", managed->version.major, " is not supported; export version ",
                   DLPACK_MAJOR_VERSION);
  }
  DT_ASSIGN_OR_RETURN(Tensor view, View(managed->dl_tensor, producer, DeleterOf(managed)));
  if ((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0) return view;
  try {
    return view.Clone();
  } catch (const Error& error) {
    view.storage().block()->release = nullptr;
    return error.status();
  }
}

absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* managed, std::optional<CudaStream> producer) {
  if (managed == nullptr) return Invalid("the DLPack tensor is null");
  return View(managed->dl_tensor, producer, DeleterOf(managed));
}

}  // namespace dtensor
