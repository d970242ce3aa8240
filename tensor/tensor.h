#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/tensor/allocator.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/device.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/error.h"
#include "dtensor/tensor/scalar.h"
#include "dtensor/tensor/shape.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One rank's tensor: a strided view of shared storage. Copies of a Tensor refer to the same
// elements, and const doesn't protect them. Methods throw Error unless they return a status.
//
// Pass `world.allocator()` when creating a tensor that other ranks will read: they can then read it
// in place. New tensors made from a tensor use its allocator.
//
// On a GPU, work is ordered on the current stream (see stream.h), and only what brings values to
// the host waits for it.
class Tensor {
 public:
  // A placeholder with no elements and no storage.
  Tensor();
  // A contiguous view from the start of `storage`, which must be large enough.
  Tensor(Storage storage, DimsView shape, DType dtype);

  // Contiguous and not initialised. Empty is the same, but throws.
  static absl::StatusOr<Tensor> Allocate(DimsView shape, DType dtype,
                                         Allocator& allocator = HeapAllocator());
  static Tensor Empty(DimsView shape, DType dtype, Allocator& allocator = HeapAllocator());
  static Tensor Zeros(DimsView shape, DType dtype, Allocator& allocator = HeapAllocator());
  static Tensor Full(DimsView shape, Scalar value, DType dtype,
                     Allocator& allocator = HeapAllocator());
  // 0, 1, 2 and so on, in row-major order.
  static Tensor Iota(DimsView shape, DType dtype, Allocator& allocator = HeapAllocator());
  // Copies `values`, which are in row-major order.
  template <typename T>
  static Tensor FromVector(DimsView shape, const std::vector<T>& values,
                           Allocator& allocator = HeapAllocator()) {
    const bool on_host = allocator.device().is_cpu();
    Tensor tensor = Empty(shape, DTypeOf<T>(), on_host ? allocator : HeapAllocator());
    tensor.ExpectElementCount(std::ssize(values));
    std::copy(values.begin(), values.end(), tensor.data<T>());
    return on_host ? tensor : tensor.Clone(allocator);
  }

  struct BorrowOptions {
    // In elements; row-major if empty.
    Dims strides;
    Device device;
    // Runs when the last view goes. Without it, the caller keeps the memory alive that long.
    std::function<void()> release;
  };
  // A view of the caller's memory, which must be aligned to its elements. After a failure the
  // caller still owns it.
  static absl::StatusOr<Tensor> Borrow(void* data, DimsView shape, DType dtype);
  static absl::StatusOr<Tensor> Borrow(void* data, DimsView shape, DType dtype,
                                       BorrowOptions options);

  bool defined() const { return static_cast<bool>(storage_); }
  const Shape& shape() const { return shape_; }
  // In elements.
  const Dims& strides() const { return strides_; }
  DType dtype() const { return dtype_; }
  Device device() const { return storage_.device(); }
  int ndim() const { return static_cast<int>(shape_.size()); }
  int64_t size(int dim) const;
  int64_t num_elements() const { return NumElements(shape_); }
  int64_t num_bytes() const { return num_elements() * SizeOf(dtype_); }
  bool is_contiguous() const;
  const Storage& storage() const { return storage_; }
  // The storage's allocator, or its device's for borrowed memory.
  Allocator& allocator() const;

  // The element at index 0 of every dim, in the memory of device().
  std::byte* bytes() const { return data_; }
  template <typename T>
  T* data() const {
    ExpectDType(DTypeOf<std::remove_const_t<T>>());
    return reinterpret_cast<T*>(data_);
  }

  // Views. Dims may count from the end.
  Tensor Slice(int dim, int64_t begin, int64_t end) const;
  Tensor Slice(const Box& box) const;
  Tensor Transpose(int dim_a, int dim_b) const;
  // Repeats dims of size 1, and adds leading dims, without copying.
  Tensor Expand(DimsView shape) const;

  // The same elements in another shape. View throws unless strides can express it.
  Tensor View(DimsView shape) const;
  Tensor ViewOrCopy(DimsView shape) const;
  // Internal. Not checked.
  Tensor WithStrides(DimsView shape, DimsView strides) const;

  // A view if this tensor is contiguous or 1-D, and otherwise a copy.
  Tensor Reshape(DimsView shape) const;
  // These three return this tensor if there is nothing to change.
  Tensor Contiguous() const;
  // Converts as Scalar::Store does.
  Tensor To(DType dtype) const;
  Tensor To(Device device) const;

  // Always a contiguous copy.
  Tensor Clone() const { return Clone(allocator()); }
  Tensor Clone(Allocator& allocator) const;

  // `source` has this shape and dtype. It may overlap this tensor, or be on another device.
  void CopyFrom(const Tensor& source) const;
  void Fill(Scalar value) const;

  // Says that the storage was written through data(), so that Backward refuses what it saved of it.
  // The library's own writes say so themselves.
  void MarkWritten() const { storage_.MarkWritten(); }

  // Internal. Whether its values were taken from a tensor that requires a gradient, which can't
  // flow through a Tensor. Views and copies of it say so too. A view for which it is not set goes
  // by what CopyFrom has written there.
  bool drops_gradient() const { return drops_gradient_ ? *drops_gradient_ : IsStorageMarked(); }
  void set_drops_gradient(std::optional<bool> drops) { drops_gradient_ = drops; }

  Scalar At(DimsView index) const;
  // The elements in row-major order, converted to T.
  template <typename T>
  std::vector<T> ToVector() const {
    const Tensor values = To(Device::Cpu()).To(DTypeOf<T>()).Contiguous();
    return std::vector<T>(values.data<T>(), values.data<T>() + num_elements());
  }

  // The values in nested brackets, with the middle of long dims left out.
  std::string ValuesToString() const;
  // "f32[2x3] [[0, 1, 2], ...".
  std::string ToString() const;
  friend std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

 private:
  void CopyValuesFrom(const Tensor& source) const;
  // Views that were taken before a write must see its mark, so that is kept with the storage.
  void MarkStorage(bool drops_gradient) const;
  bool IsStorageMarked() const;
  void ExpectDType(DType dtype) const;
  void ExpectElementCount(int64_t count) const;

  Storage storage_;
  std::byte* data_ = nullptr;
  Shape shape_ = {0};
  Dims strides_ = {1};
  DType dtype_ = DType::kF32;
  std::optional<bool> drops_gradient_;
};

// Declared here too, since a friend alone is not exported.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

// Defaulted in the class, `Tensor{}` would first zero all of its bytes, slowly.
inline Tensor::Tensor() = default;

// Internal. From the address of the tensor's lowest byte to just past its highest; 0 to 0 if it is
// empty.
Range AddressRange(const Tensor& tensor);

// False only if no byte belongs to both. Interleaved views count as overlapping.
bool MayOverlap(const Tensor& a, const Tensor& b);

// Whether two indices may name one element, as after Expand. Such a tensor can't be written to.
bool MayOverlapItself(const Tensor& tensor);

}  // namespace dtensor

#pragma GCC visibility pop
