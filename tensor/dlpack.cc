#include "dtensor/tensor/dlpack.h"

#include <dlpack/dlpack.h>

#include "dtensor/tensor/status_util.h"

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

template <typename Managed>
Managed* Export(const Tensor& tensor) {
  struct Owner {
    Tensor tensor;
    Managed managed;
  };
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below.
  auto* owner = new Owner{tensor, {}};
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

absl::StatusOr<Tensor> View(const DLTensor& source, std::function<void()> release) {
  if (source.ndim < 0 || (source.ndim > 0 && source.shape == nullptr)) {
    return Invalid("the DLPack tensor has no valid shape");
  }
  DT_ASSIGN_OR_RETURN(const DType dtype, DTypeFrom(source.dtype));
  Tensor::BorrowOptions options{.release = std::move(release)};
  DT_ASSIGN_OR_RETURN(options.device, DeviceFrom(source.device));
  if (source.strides != nullptr) {
    options.strides.assign(source.strides, source.strides + source.ndim);
  }
  auto* data = static_cast<std::byte*>(source.data);
  return Tensor::Borrow(data != nullptr ? data + source.byte_offset : nullptr,
                        DimsView(source.shape, source.ndim), dtype, std::move(options));
}

template <typename Managed>
std::function<void()> DeleterOf(Managed* managed) {
  return [managed] {
    if (managed->deleter != nullptr) managed->deleter(managed);
  };
}

}  // namespace

DLManagedTensorVersioned* ToDLPack(const Tensor& tensor) {
  auto* managed = Export<DLManagedTensorVersioned>(tensor);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}

DLManagedTensor* ToLegacyDLPack(const Tensor& tensor) { return Export<DLManagedTensor>(tensor); }

absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* managed) {
  if (managed == nullptr) return Invalid("the DLPack tensor is null");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    return Invalid("DLPack version ", managed->version.major, " is not supported; export version ",
                   DLPACK_MAJOR_VERSION);
  }
  if ((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0) {
    return View(managed->dl_tensor, DeleterOf(managed));
  }
  DT_ASSIGN_OR_RETURN(const Tensor view, View(managed->dl_tensor, nullptr));
  try {
    Tensor copy = view.Clone();
    DeleterOf(managed)();
    return copy;
  } catch (const Error& error) {
    return error.status();
  }
}

absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* managed) {
  if (managed == nullptr) return Invalid("the DLPack tensor is null");
  return View(managed->dl_tensor, DeleterOf(managed));
}

}  // namespace dtensor
