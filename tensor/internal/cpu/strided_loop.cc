#include "dtensor/tensor/internal/cpu/strided_loop.h"

#include <algorithm>
#include <utility>

#include "dtensor/tensor/internal/cpu/row_kernels.h"
#include "dtensor/tensor/internal/cpu/string_copy.h"
#include "dtensor/tensor/internal/cpu/transpose.h"

namespace dtensor::cpu {

namespace {

std::byte* AsPointer(int64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Short rows that follow each other are gathered in the cache, and streamed as one long row.
template <typename Write>
void StreamThroughTile(const Rows& all, Write write) {
  alignas(64) std::byte tile[2048];
  const std::byte* const gathered = tile;
  absl::InlinedVector<const std::byte*, 8> sources(all.sources, all.sources + all.source_count);
  Rows part = all;
  part.destination = tile;
  part.sources = sources.data();
  part.stream = false;
  part.is_part_of_more = true;
  // A multiple of 8 rows is nearly always whole cache lines.
  const int64_t most = std::ssize(tile) / all.destination_stride / 8 * 8;
  for (int64_t row = 0; row < all.count; row += most) {
    part.count = std::min(most, all.count - row);
    write(part);
    for (int i = 0; i < all.source_count; ++i) sources[i] += most * all.source_strides[i];
    CopyRows({.dtype = all.dtype,
              .count = 1,
              .length = part.count * all.length,
              .destination = all.destination + row * all.destination_stride,
              .source_count = 1,
              .sources = &gathered,
              .source_strides = all.source_strides,
              .stream = true});
  }
}

}  // namespace

void StridedLoop::Grow() { words_.resize(2 * (operands_ + 1) * record_words()); }

void StridedLoop::AddPackedOperand() {
  int64_t strides[kMaxDims];
  for (int64_t dim = ndim_, stride = 1; dim-- > 0; stride *= sizes_[dim]) strides[dim] = stride;
  AddOperand(nullptr, strides);
}

void StridedLoop::Prepare() {
  const int64_t element = SizeOf(dtype_), pitch = record_words();
  int64_t *const first = RecordOf(0) + 1, *const end = first + operands_ * pitch;
  const auto every_operand = [&](auto holds) {
    for (int64_t* strides = first; strides != end; strides += pitch) {
      if (!holds(strides)) return false;
    }
    return true;
  };
  const auto for_each_operand = [&](auto change) {
    for (int64_t* strides = first; strides != end; strides += pitch) change(strides);
  };
  int kept = 0;
  for (int dim = 0; dim < ndim_; ++dim) {
    const int64_t size = sizes_[dim];
    if (size == 1) continue;
    if (kept > 0 && every_operand([&](const int64_t* strides) {
          return strides[kept - 1] == strides[dim] * size;
        })) {
      sizes_[kept - 1] *= size;
    } else {
      sizes_[kept++] = size;
    }
    if (kept - 1 != dim)
      for_each_operand([&](int64_t* strides) { strides[kept - 1] = strides[dim]; });
  }
  if (kept == 0 ||
      !every_operand([&](const int64_t* strides) { return strides[kept - 1] == element; })) {
    for_each_operand([&](int64_t* strides) { strides[kept] = element; });
    sizes_[kept++] = 1;
  }
  if (kept == 1) {
    for_each_operand([&](int64_t* strides) { strides[1] = element; });
    sizes_[kept++] = std::exchange(sizes_[0], 1);
  }
  ndim_ = kept;
}

bool StridedLoop::leaves_gaps_in_lines() const {
  const int64_t bytes = sizes_[ndim_ - 1] * SizeOf(dtype_);
  return bytes < kShortestStreamedRow && RecordOf(0)[ndim_ - 1] > bytes;
}

void StridedLoop::Run(Range range) const {
  if (range.empty()) return;
  if (ndim_ == 2 && operands_ <= kInlineOperands && range.size() == sizes_[0] * sizes_[1]) {
    std::byte* data[kInlineOperands];
    int64_t row_strides[kInlineOperands];
    for (int operand = 0; operand < operands_; ++operand) {
      data[operand] = AsPointer(RecordOf(operand)[0]);
      row_strides[operand] = RecordOf(operand)[1];
    }
    RunRows(sizes_[0], sizes_[1], data, row_strides);
  } else {
    RunPart(range);
  }
  if (options_.stream) FinishStreaming();
}

void StridedLoop::PackForPeer(Range range, std::byte* to) {
  const int64_t bytes = range.size() * SizeOf(dtype_);
  if (bytes < kShortestStringCopy || options_.stream || !HasFastStringCopy()) {
    MovePacked(0, range.begin, to);
    return Run(range);
  }
  const std::byte* from = AsPointer(RecordOf(1)[0] + range.begin * SizeOf(dtype_));
  const bool is_one_row = ndim_ == 2 && sizes_[0] == 1;
  if (is_one_row && SuitsStringCopy(to, from)) return CopyString(to, from, bytes);
  PackThroughTile(range, to);
}

// A string copy for each row would be too short to spare the fetches.
[[gnu::noinline]] void StridedLoop::PackThroughTile(Range range, std::byte* to) {
  alignas(64) std::byte tile[16 << 10];
  const int64_t element = SizeOf(dtype_), most = std::ssize(tile) / element;
  for (int64_t at = range.begin; at < range.end; at += most) {
    const Range part{at, std::min(at + most, range.end)};
    MovePacked(0, at, tile);
    Run(part);
    CopyString(to + (at - range.begin) * element, tile, part.size() * element);
  }
}

void StridedLoop::RunRows(int64_t count, int64_t length, std::byte* const* data,
                          const int64_t* row_strides) const {
  const Rows rows{.dtype = dtype_,
                  .count = count,
                  .length = length,
                  .destination = data[0],
                  .destination_stride = row_strides[0],
                  .source_count = operands_ - 1,
                  .sources = &data[1],
                  .source_strides = &row_strides[1],
                  .stream = options_.stream,
                  .is_part_of_more = count < sizes_[ndim_ - 2]};
  const auto write = [this](const Rows& some) {
    operands_ == 2 ? CopyRows(some) : ReduceRows(some, options_.reduction, options_.divisor);
  };
  const int64_t bytes = length * SizeOf(dtype_);
  const bool is_tiled = options_.stream && bytes < kShortestStreamedRow &&
                        row_strides[0] == bytes && count * bytes >= 4096;
  is_tiled ? StreamThroughTile(rows, write) : write(rows);
}

void StridedLoop::RunPart(Range range) const {
  const int last = ndim_ - 1;
  const int64_t length = sizes_[last];
  int64_t index[kMaxDims + 2];
  for (int64_t rest = range.begin, dim = last; dim >= 0; --dim) {
    index[dim] = rest < sizes_[dim] ? rest : rest % sizes_[dim];
    rest = rest < sizes_[dim] ? 0 : rest / sizes_[dim];
  }
  absl::InlinedVector<std::byte*, kInlineOperands> data(operands_);
  absl::InlinedVector<int64_t, kInlineOperands> row_strides(operands_);
  for (int64_t left = range.size(); left > 0;) {
    for (int operand = 0; operand < operands_; ++operand) {
      const int64_t* strides = RecordOf(operand) + 1;
      int64_t address = RecordOf(operand)[0];
      for (int dim = 0; dim <= last; ++dim) address += index[dim] * strides[dim];
      data[operand] = AsPointer(address);
      row_strides[operand] = strides[last - 1];
    }
    const int64_t taken = std::min(length - index[last], left);
    const int64_t count =
        taken < length ? 1 : std::min(sizes_[last - 1] - index[last - 1], left / length);
    RunRows(count, taken, data.data(), row_strides.data());
    left -= count * taken;
    index[last] = 0;
    index[last - 1] += count;
    for (int dim = last - 1; dim > 0 && index[dim] == sizes_[dim]; --dim) {
      index[dim] = 0;
      ++index[dim - 1];
    }
  }
}

void CopyStrided(DType dtype, DimsView sizes, std::byte* to, DimsView to_strides,
                 const std::byte* from, DimsView from_strides) {
  if (CopyTransposed(dtype, sizes, to, to_strides, from, from_strides)) return;
  StridedLoop loop;
  loop.Reset(dtype, sizes, {});
  loop.AddOperand(to, to_strides.data());
  loop.AddOperand(from, from_strides.data());
  loop.Prepare();
  loop.Run({0, NumElements(sizes)});
}

}  // namespace dtensor::cpu
