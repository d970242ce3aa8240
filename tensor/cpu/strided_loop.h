#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "dtensor/tensor/box.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/reduction.h"
#include "dtensor/tensor/shape.h"

namespace dtensor::cpu {

// Copies one strided source, or reduces several, into a strided destination, in one pass.
// Elements are numbered in row-major order, so any run of them can be done on its own.
class StridedLoop {
 public:
  struct Options {
    // Used only with two or more sources.
    Reduction reduction = Reduction::kSum;
    int64_t divisor = 1;
    // Writes around the cache, for results too large to stay in it.
    bool stream = false;
  };

  // Starts over. Then add the destination, then the sources, and then call Prepare.
  void Reset(DType dtype, DimsView sizes, const Options& options);
  // `strides` has one entry per dim, in elements.
  void AddOperand(const std::byte* data, const int64_t* strides);
  // Adds an operand whose elements follow each other, and whose place MovePacked gives.
  void AddPackedOperand();
  // Merges the dims that every operand crosses contiguously.
  void Prepare();

  // Says that element `index` of packed operand `operand` is now at `address`.
  void MovePacked(int operand, int64_t index, const std::byte* address) {
    bases_[operand] = reinterpret_cast<uintptr_t>(address) - index * SizeOf(dtype_);
  }

  // Thread-safe for ranges that don't overlap.
  void Run(Range range) const;

 private:
  static constexpr int kInlineOperands = 9;

  int64_t& stride(int operand, int dim) { return strides_[operand * stride_count_ + dim]; }
  int64_t stride(int operand, int dim) const { return strides_[operand * stride_count_ + dim]; }

  DType dtype_ = DType::kF32;
  Options options_;
  // After Prepare there are at least two: the last is contiguous, and the one before it is rows.
  Dims sizes_;
  int stride_count_ = 0;
  // Integers, because a packed operand's element 0 may lie outside any object.
  absl::InlinedVector<uintptr_t, kInlineOperands> bases_;
  absl::InlinedVector<int64_t, 6 * kInlineOperands> strides_;  // In bytes.
};

// Strides are in elements. The two sides must not overlap.
void CopyStrided(DType dtype, DimsView sizes, std::byte* to, DimsView to_strides,
                 const std::byte* from, DimsView from_strides);

}  // namespace dtensor::cpu
