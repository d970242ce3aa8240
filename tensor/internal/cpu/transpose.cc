#include "dtensor/tensor/internal/cpu/transpose.h"

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "dtensor/tensor/box.h"

namespace dtensor::cpu {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Element (row, column) goes from `from[row * from_stride + column]` to `to[column * to_stride +
// row]`.
template <typename T>
void Transpose(int64_t rows, int64_t columns, std::byte* to_bytes, int64_t to_stride,
               const std::byte* from_bytes, int64_t from_stride) {
  constexpr hn::Full128<T> kTag;
  constexpr int64_t kSide = 16 / sizeof(T), kLine = 64 / sizeof(T);
  auto* const to = reinterpret_cast<T*>(to_bytes);
  const auto* const from = reinterpret_cast<const T*>(from_bytes);
  const int64_t whole_rows = rows / kSide * kSide, whole_columns = columns / kSide * kSide;
  // Each line of the destination is finished before the next are touched.
  for (int64_t band = 0; band < whole_rows; band += kLine) {
    for (int64_t column = 0; column < whole_columns; column += kSide) {
      for (int64_t row = band; row < std::min(band + kLine, whole_rows); row += kSide) {
        hn::Vec<decltype(kTag)> tile[kSide], next[kSide];
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kSide; ++i)
          tile[i] = hn::LoadU(kTag, from + (row + i) * from_stride + column);
        HWY_UNROLL(4)
        for (int64_t round = 1; round < kSide; round *= 2) {
          HWY_UNROLL(8)
          for (int64_t i = 0; i < kSide / 2; ++i) {
            next[2 * i] = hn::InterleaveLower(kTag, tile[i], tile[i + kSide / 2]);
            next[2 * i + 1] = hn::InterleaveUpper(kTag, tile[i], tile[i + kSide / 2]);
          }
          HWY_UNROLL(16)
          for (int64_t i = 0; i < kSide; ++i) tile[i] = next[i];
        }
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kSide; ++i)
          hn::StoreU(tile[i], kTag, to + (column + i) * to_stride + row);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      std::memcpy(to + column * to_stride + row, from + row * from_stride + column, sizeof(T));
  }
}

}  // namespace

bool CopyTransposed(DType dtype, DimsView sizes, std::byte* to, DimsView to_strides,
                    const std::byte* from, DimsView from_strides) {
  constexpr int64_t kShortest = 8;
  const auto contiguous_dim = [&](DimsView strides) {
    size_t dim = 0;
    while (dim < sizes.size() && (strides[dim] != 1 || sizes[dim] < kShortest)) ++dim;
    return dim;
  };
  const size_t rows = contiguous_dim(to_strides), columns = contiguous_dim(from_strides);
  if (rows == columns || std::max(rows, columns) == sizes.size()) return false;
  const int64_t size = SizeOf(dtype);
  const auto transpose = size == 1   ? Transpose<uint8_t>
                         : size == 2 ? Transpose<uint16_t>
                         : size == 4 ? Transpose<uint32_t>
                                     : Transpose<uint64_t>;
  Box others = Box::Whole(sizes);
  others.sizes[rows] = others.sizes[columns] = 1;
  for (int64_t at = 0; at < others.volume(); ++at) {
    const Dims index = others.IndexAt(at);
    const auto distance = [&](DimsView strides) {
      return size * std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
    };
    transpose(sizes[rows], sizes[columns], to + distance(to_strides), to_strides[columns],
              from + distance(from_strides), from_strides[rows]);
  }
  return true;
}

}  // namespace dtensor::cpu
