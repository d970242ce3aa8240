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
  void Reset(DType dtype, DimsView sizes, const Options& options) {
    dtype_ = dtype;
    options_ = options;
    ndim_ = given_ndim_ = static_cast<int>(sizes.size());
    for (int dim = 0; dim < ndim_; ++dim) sizes_[dim] = sizes[dim];
    operands_ = 0;
  }
  // `strides` has one entry per dim, in elements.
  void AddOperand(const std::byte* data, const int64_t* strides) {
    if (std::ssize(words_) < (operands_ + 1) * record_words()) Grow();
    int64_t* record = RecordOf(operands_++);
    record[0] = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data));
    for (int dim = 0; dim < ndim_; ++dim) record[1 + dim] = strides[dim] * SizeOf(dtype_);
  }
  // Adds an operand whose elements follow each other, and whose place MovePacked gives.
  void AddPackedOperand();
  // Merges the dims that every operand crosses contiguously.
  void Prepare();

  // Says that element `index` of packed operand `operand` is now at `address`.
  void MovePacked(int operand, int64_t index, const std::byte* address) {
    RecordOf(operand)[0] =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(address)) - index * SizeOf(dtype_);
  }

  // Thread-safe for ranges that don't overlap.
  void Run(Range range) const;
  void RunAll() const { Run({0, NumElements({sizes_, static_cast<size_t>(ndim_)})}); }

  // For a copy whose destination is packed, in lines that another core has read: puts the elements
  // of `range` at `to`.
  void PackForPeer(Range range, std::byte* to);

  // Whether it writes so little of each cache line that others had best write theirs at the same
  // time.
  bool leaves_gaps_in_lines() const;

 private:
  static constexpr int kInlineOperands = 9;

  // Prepare may add two dims.
  int64_t record_words() const { return given_ndim_ + 3; }
  int64_t* RecordOf(int operand) { return words_.data() + operand * record_words(); }
  const int64_t* RecordOf(int operand) const { return words_.data() + operand * record_words(); }
  void Grow();
  // `data` and `row_strides` have an entry for each operand.
  void RunRows(int64_t count, int64_t length, std::byte* const* data,
               const int64_t* row_strides) const;
  void RunPart(Range range) const;
  void PackThroughTile(Range range, std::byte* to);

  DType dtype_ = DType::kF32;
  Options options_;
  int given_ndim_ = 0;
  // After Prepare there are at least two: the last is contiguous, and the one before it is rows.
  int ndim_ = 0;
  int64_t sizes_[kMaxDims + 2];
  int operands_ = 0;
  // Each operand's record: its address, and its strides in bytes. The address is an integer,
  // because a packed operand's element 0 may lie outside any object. It never shrinks.
  absl::InlinedVector<int64_t, 6 * kInlineOperands> words_ = decltype(words_)(6 * kInlineOperands);
};

// Strides are in elements. The two sides must not overlap.
void CopyStrided(DType dtype, DimsView sizes, std::byte* to, DimsView to_strides,
                 const std::byte* from, DimsView from_strides);

}  // namespace dtensor::cpu
