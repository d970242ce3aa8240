#include "dtensor/tensor/tensor.h"

#include <cstdlib>
#include <utility>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/tensor/internal/cpu/convert.h"
#include "dtensor/tensor/internal/cpu/strided_loop.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor {
namespace {

absl::Status CheckStrides(DimsView shape, DimsView strides, DType dtype) {
  if (strides.size() != shape.size()) {
    return Invalid("shape ", ShapeToString(shape), " needs ", shape.size(), " strides, not ",
                   strides.size());
  }
  double reach = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    reach += std::abs(static_cast<double>(strides[dim])) *
             static_cast<double>(std::max<int64_t>(shape[dim], 1));
  }
  if (reach * static_cast<double>(SizeOf(dtype)) < 0x1p62) return absl::OkStatus();
  return Invalid("strides ", absl::StrJoin(strides, ","), " overflow on shape ",
                 ShapeToString(shape));
}

// The strides under which the elements of `tensor` have `shape`, if there are any.
std::optional<Dims> StridesOfView(const Tensor& tensor, DimsView shape) {
  if (tensor.is_contiguous()) return ContiguousStrides(shape);
  Dims strides(shape.size());
  int old_dim = tensor.ndim();
  // The old dims from `old_dim` on still have `left` elements to give, `stride` apart.
  int64_t left = 1;
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    while (left % shape[dim] != 0) {
      if (tensor.shape()[--old_dim] == 1) continue;
      if (left == 1) stride = tensor.strides()[old_dim];
      if (tensor.strides()[old_dim] != stride * left) return std::nullopt;
      left *= tensor.shape()[old_dim];
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
  }
  return strides;
}

void ExpectSameCount(const Tensor& tensor, DimsView shape) {
  OrThrow(CheckShape(shape, tensor.dtype()));
  if (NumElements(shape) == tensor.num_elements()) return;
  ThrowInvalid("can't reshape ", ShapeToString(tensor.shape()), " to ", ShapeToString(shape),
               ": their element counts differ");
}

void ExpectWritable(const Tensor& tensor) {
  if (!MayOverlapItself(tensor)) return;
  ThrowInvalid("can't write to a tensor whose elements share memory; Clone it first");
}

}  // namespace

[[gnu::flatten]] Tensor::Tensor(Storage storage, DimsView shape, DType dtype)
    : storage_(std::move(storage)),
      data_(storage_.data()),
      shape_(shape.begin(), shape.end()),
      strides_(ContiguousStrides(shape)),
      dtype_(dtype) {}

absl::StatusOr<Tensor> Tensor::Allocate(DimsView shape, DType dtype, Allocator& allocator) {
  DT_RETURN_IF_ERROR(CheckShape(shape, dtype));
  DT_ASSIGN_OR_RETURN(Storage storage, allocator.Allocate(NumElements(shape) * SizeOf(dtype)));
  return Tensor(std::move(storage), shape, dtype);
}

Tensor Tensor::Empty(DimsView shape, DType dtype, Allocator& allocator) {
  return OrThrow(Allocate(shape, dtype, allocator));
}

Tensor Tensor::Zeros(DimsView shape, DType dtype, Allocator& allocator) {
  return Full(shape, 0, dtype, allocator);
}

Tensor Tensor::Full(DimsView shape, Scalar value, DType dtype, Allocator& allocator) {
  Tensor tensor = Empty(shape, dtype, allocator);
  tensor.Fill(value);
  return tensor;
}

Tensor Tensor::Iota(DimsView shape, DType dtype, Allocator& allocator) {
  if (!allocator.device().is_cpu()) return Iota(shape, dtype).Clone(allocator);
  Tensor tensor = Empty(shape, dtype, allocator);
  const int64_t count = tensor.num_elements();
  for (int64_t i = 0; i < count; ++i) Scalar(i).Store(dtype, tensor.data_ + i * SizeOf(dtype));
  return tensor;
}

absl::StatusOr<Tensor> Tensor::Borrow(void* data, DimsView shape, DType dtype) {
  return Borrow(data, shape, dtype, {});
}

absl::StatusOr<Tensor> Tensor::Borrow(void* data, DimsView shape, DType dtype,
                                      BorrowOptions options) {
  DT_RETURN_IF_ERROR(CheckShape(shape, dtype));
  if (!options.strides.empty()) DT_RETURN_IF_ERROR(CheckStrides(shape, options.strides, dtype));
  if (data == nullptr && NumElements(shape) > 0) {
    return Invalid("the data of a tensor of shape ", ShapeToString(shape), " is null");
  }
  if (reinterpret_cast<uintptr_t>(data) % SizeOf(dtype) != 0) {
    return Invalid(dtensor::ToString(dtype), " data must be aligned to ", SizeOf(dtype), " bytes");
  }
  Tensor tensor(Storage::Borrow(data, options.device, std::move(options.release)), shape, dtype);
  if (!options.strides.empty()) tensor.strides_ = std::move(options.strides);
  return tensor;
}

int64_t Tensor::size(int dim) const { return shape_[OrThrow(ResolveDim(dim, shape_))]; }

bool Tensor::is_contiguous() const { return IsContiguous(shape_, strides_.data()); }

Allocator& Tensor::allocator() const {
  return storage_.allocator() != nullptr ? *storage_.allocator() : AllocatorOf(device());
}

Tensor Tensor::Slice(int dim, int64_t begin, int64_t end) const {
  dim = OrThrow(ResolveDim(dim, shape_));
  if (begin < 0 || end < begin || end > shape_[dim]) {
    ThrowInvalid("slice ", begin, ":", end, " is outside dim ", dim, " of shape ",
                 ShapeToString(shape_));
  }
  Box box = Box::Whole(shape_);
  box.offsets[dim] = begin;
  box.sizes[dim] = end - begin;
  return Slice(box);
}

Tensor Tensor::Slice(const Box& box) const {
  if (!box.FitsIn(shape_)) {
    ThrowInvalid("offsets ", absl::StrJoin(box.offsets, ","), " and sizes ",
                 absl::StrJoin(box.sizes, ","), " are outside shape ", ShapeToString(shape_));
  }
  Tensor view = *this;
  view.shape_ = box.sizes;
  if (box.empty()) return view;
  for (int dim = 0; dim < ndim(); ++dim) {
    view.data_ += box.offsets[dim] * strides_[dim] * SizeOf(dtype_);
  }
  return view;
}

Tensor Tensor::Transpose(int dim_a, int dim_b) const {
  dim_a = OrThrow(ResolveDim(dim_a, shape_));
  dim_b = OrThrow(ResolveDim(dim_b, shape_));
  Tensor view = *this;
  std::swap(view.shape_[dim_a], view.shape_[dim_b]);
  std::swap(view.strides_[dim_a], view.strides_[dim_b]);
  return view;
}

Tensor Tensor::Expand(DimsView shape) const {
  OrThrow(CheckShape(shape, dtype_));
  Tensor view = *this;
  view.shape_.assign(shape.begin(), shape.end());
  view.strides_.assign(shape.size(), 0);
  const int added = view.ndim() - ndim();
  for (int dim = 0; dim < ndim(); ++dim) {
    if (added < 0 || (shape_[dim] != 1 && shape_[dim] != shape[added + dim]))
      ThrowInvalid("can't expand shape ", ShapeToString(shape_), " to ", ShapeToString(shape));
    if (shape_[dim] != 1) view.strides_[added + dim] = strides_[dim];
  }
  return view;
}

Tensor Tensor::View(DimsView shape) const {
  ExpectSameCount(*this, shape);
  if (const auto strides = StridesOfView(*this, shape)) return WithStrides(shape, *strides);
  ThrowInvalid("the strides ", absl::StrJoin(strides_, ","), " of shape ", ShapeToString(shape_),
               " allow no view of shape ", ShapeToString(shape), "; use Reshape");
}

Tensor Tensor::ViewOrCopy(DimsView shape) const {
  ExpectSameCount(*this, shape);
  if (const auto strides = StridesOfView(*this, shape)) return WithStrides(shape, *strides);
  return Clone().View(shape);
}

Tensor Tensor::WithStrides(DimsView shape, DimsView strides) const {
  Tensor view = *this;
  view.shape_.assign(shape.begin(), shape.end());
  view.strides_.assign(strides.begin(), strides.end());
  return view;
}

Tensor Tensor::Reshape(DimsView shape) const {
  ExpectSameCount(*this, shape);
  return (ndim() == 1 ? *this : Contiguous()).View(shape);
}

Tensor Tensor::Contiguous() const { return is_contiguous() ? *this : Clone(); }

Tensor Tensor::To(DType dtype) const {
  if (dtype == dtype_) return *this;
  const Tensor source = Contiguous();
  Tensor result = Empty(shape_, dtype, allocator());
  if (device().is_cpu()) {
    cpu::Convert(num_elements(), dtype, result.data_, dtype_, source.data_);
  } else {
    Gpu::Of(device()).Convert(result, source);
  }
  result.MarkStorage(drops_gradient());
  return result;
}

Tensor Tensor::To(Device device) const {
  return device == this->device() ? *this : Clone(AllocatorOf(device));
}

Tensor Tensor::Clone(Allocator& allocator) const {
  Tensor copy = Empty(shape_, dtype_, allocator);
  copy.CopyValuesFrom(*this);
  copy.MarkStorage(drops_gradient());
  return copy;
}

void Tensor::CopyFrom(const Tensor& source) const {
  if (source.shape_ != shape_) {
    ThrowInvalid("can't copy shape ", ShapeToString(source.shape_), " into shape ",
                 ShapeToString(shape_));
  }
  source.ExpectDType(dtype_);
  ExpectWritable(*this);
  MarkWritten();
  const bool drops = source.drops_gradient();
  if (MayOverlap(*this, source)) {
    CopyValuesFrom(source.Clone());
  } else {
    CopyValuesFrom(source);
  }
  MarkStorage(drops);
}

void Tensor::CopyValuesFrom(const Tensor& source) const {
  if (const Device gpu = device().is_cpu() ? source.device() : device(); !gpu.is_cpu()) {
    return Gpu::Of(gpu).Copy(*this, source);
  }
  cpu::CopyStrided(dtype_, shape_, data_, strides_, source.data_, source.strides_);
}

void Tensor::Fill(Scalar value) const {
  MarkWritten();
  MarkStorage(false);
  if (!device().is_cpu()) return Gpu::Of(device()).Fill(*this, value);
  std::byte element[8];
  value.Store(dtype_, element);
  cpu::CopyStrided(dtype_, shape_, data_, strides_, element, Dims(ndim(), 0));
}

bool Tensor::IsStorageMarked() const {
  if (!defined() || storage_.block()->dropped_end == 0) return false;
  const Range own = AddressRange(*this);
  return own.begin < storage_.block()->dropped_end && storage_.block()->dropped_begin < own.end;
}

void Tensor::MarkStorage(bool drops_gradient) const {
  if (!defined() || (!drops_gradient && storage_.block()->dropped_end == 0)) return;
  std::atomic<int64_t>&begin = storage_.block()->dropped_begin,
  &end = storage_.block()->dropped_end;
  const Range own = AddressRange(*this);
  if (own.empty()) return;
  if (drops_gradient) {
    begin = end == 0 ? own.begin : std::min(begin.load(), own.begin);
    end = std::max(end.load(), own.end);
  } else if (is_contiguous() && own.begin <= begin && end <= own.end) {
    end = 0;
  }
}

Scalar Tensor::At(DimsView index) const {
  const Box element{Dims(index.begin(), index.end()), Dims(index.size(), 1)};
  return Scalar::Load(dtype_, Slice(element).To(Device::Cpu()).data_);
}

void Tensor::ExpectDType(DType dtype) const {
  if (dtype == dtype_) return;
  ThrowInvalid("the tensor is ", dtensor::ToString(dtype_), ", not ", dtensor::ToString(dtype),
               "; convert it with To");
}

void Tensor::ExpectElementCount(int64_t count) const {
  if (count == num_elements()) return;
  ThrowInvalid("shape ", ShapeToString(shape_), " needs ", num_elements(), " values, not ", count);
}

Range AddressRange(const Tensor& tensor) {
  const auto first = static_cast<int64_t>(reinterpret_cast<intptr_t>(tensor.bytes()));
  Range range{first, first + SizeOf(tensor.dtype())};
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    if (tensor.shape()[dim] == 0) return {};
    const int64_t reach = (tensor.shape()[dim] - 1) * tensor.strides()[dim];
    (reach < 0 ? range.begin : range.end) += reach * SizeOf(tensor.dtype());
  }
  return range;
}

bool MayOverlap(const Tensor& a, const Tensor& b) {
  const Range first = AddressRange(a);
  const Range second = AddressRange(b);
  return first.begin < second.end && second.begin < first.end;
}

bool MayOverlapItself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  // There is no overlap if every stride steps over all that the smaller strides can reach.
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    const int64_t stride = std::abs(tensor.strides()[dim]);
    int64_t reach = 0;
    for (int other = 0; other < tensor.ndim(); ++other) {
      const int64_t other_stride = std::abs(tensor.strides()[other]);
      if (other != dim && other_stride <= stride) {
        reach += other_stride * (tensor.shape()[other] - 1);
      }
    }
    if (tensor.shape()[dim] > 1 && stride <= reach) return true;
  }
  return false;
}

}  // namespace dtensor
