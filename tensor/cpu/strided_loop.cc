#include "dtensor/tensor/cpu/strided_loop.h"

#include <algorithm>

#include "dtensor/tensor/cpu/row_kernels.h"

namespace dtensor::cpu {

void StridedLoop::Reset(DType dtype, DimsView sizes, const Options& options) {
  dtype_ = dtype;
  options_ = options;
  sizes_.assign(sizes.begin(), sizes.end());
  stride_count_ = static_cast<int>(sizes.size()) + 2;  // Prepare may add two dims.
  bases_.resize(0);
  strides_.resize(0);
}

void StridedLoop::AddOperand(const std::byte* data, const int64_t* strides) {
  bases_.push_back(reinterpret_cast<uintptr_t>(data));
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    strides_.push_back(strides[dim] * SizeOf(dtype_));
  }
  strides_.push_back(0);
  strides_.push_back(0);
}

void StridedLoop::AddPackedOperand() { AddOperand(nullptr, ContiguousStrides(sizes_).data()); }

void StridedLoop::Prepare() {
  const int operands = static_cast<int>(bases_.size());
  const auto every_operand = [&](auto holds) {
    for (int operand = 0; operand < operands; ++operand) {
      if (!holds(operand)) return false;
    }
    return true;
  };
  int kept = 0;
  for (int dim = 0; dim < std::ssize(sizes_); ++dim) {
    const int64_t size = sizes_[dim];
    if (size == 1) continue;
    if (kept > 0 &&
        every_operand([&](int i) { return stride(i, kept - 1) == stride(i, dim) * size; })) {
      sizes_[kept - 1] *= size;
    } else {
      sizes_[kept++] = size;
    }
    for (int operand = 0; operand < operands; ++operand) {
      stride(operand, kept - 1) = stride(operand, dim);
    }
  }
  sizes_.resize(kept);

  if (kept == 0 || !every_operand([&](int i) { return stride(i, kept - 1) == SizeOf(dtype_); })) {
    sizes_.push_back(1);
    for (int operand = 0; operand < operands; ++operand) stride(operand, kept) = SizeOf(dtype_);
  }
  if (sizes_.size() == 1) {
    sizes_ = {1, sizes_[0]};
    for (int operand = 0; operand < operands; ++operand) stride(operand, 1) = SizeOf(dtype_);
  }
}

void StridedLoop::Run(Range range) const {
  if (range.empty()) return;
  const int operands = static_cast<int>(bases_.size());
  const int last = static_cast<int>(sizes_.size()) - 1;
  const int64_t length = sizes_[last];
  Dims index(sizes_.size(), 0);
  for (int64_t rest = range.begin, dim = last; rest != 0; rest /= sizes_[dim--]) {
    index[dim] = rest % sizes_[dim];
  }
  absl::InlinedVector<std::byte*, kInlineOperands> data(operands);
  absl::InlinedVector<int64_t, kInlineOperands> row_strides(operands);
  for (int operand = 0; operand < operands; ++operand) {
    row_strides[operand] = stride(operand, last - 1);
  }

  for (int64_t left = range.size(); left > 0;) {
    for (int operand = 0; operand < operands; ++operand) {
      uintptr_t address = bases_[operand];
      for (int dim = 0; dim <= last; ++dim) address += index[dim] * stride(operand, dim);
      data[operand] = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
    }
    const int64_t taken = std::min(length - index[last], left);
    const int64_t count =
        taken < length ? 1 : std::min(sizes_[last - 1] - index[last - 1], left / length);
    const Rows rows{.dtype = dtype_,
                    .count = count,
                    .length = taken,
                    .destination = data[0],
                    .destination_stride = row_strides[0],
                    .source_count = operands - 1,
                    .sources = &data[1],
                    .source_strides = &row_strides[1],
                    .stream = options_.stream};
    if (operands == 2) {
      CopyRows(rows);
    } else {
      ReduceRows(rows, options_.reduction, options_.divisor);
    }
    left -= count * taken;
    index[last] = 0;
    index[last - 1] += count;
    for (int dim = last - 1; dim > 0 && index[dim] == sizes_[dim]; --dim) {
      index[dim] = 0;
      ++index[dim - 1];
    }
  }
  if (options_.stream) FinishStreaming();
}

void CopyStrided(DType dtype, DimsView sizes, std::byte* to, DimsView to_strides,
                 const std::byte* from, DimsView from_strides) {
  StridedLoop loop;
  loop.Reset(dtype, sizes, {});
  loop.AddOperand(to, to_strides.data());
  loop.AddOperand(from, from_strides.data());
  loop.Prepare();
  loop.Run({0, NumElements(sizes)});
}

}  // namespace dtensor::cpu
