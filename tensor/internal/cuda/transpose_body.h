#pragma once

#include "dtensor/tensor/internal/cuda/kernel_body.h"

// A copy whose source is contiguous along another dim than its destination. Each thread turns a
// square of 16 bytes a side in its registers, so that it both reads and writes whole vectors.
namespace dtensor::cuda {

// A block takes this many squares along each side.
inline constexpr int kSquaresPerBlockSide = 16;

// The source's matrices are `rows` by `columns` squares. Strides are in bytes, and aligned.
struct Transposition {
  DT_HOST_DEVICE int64_t blocks_down() const {
    return (rows + kSquaresPerBlockSide - 1) / kSquaresPerBlockSide;
  }
  DT_HOST_DEVICE int64_t blocks_across() const {
    return (columns + kSquaresPerBlockSide - 1) / kSquaresPerBlockSide;
  }
  DT_HOST_DEVICE int64_t blocks() const { return matrices * blocks_down() * blocks_across(); }

  std::byte* to;
  const std::byte* from;
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t to_row_stride;
  int64_t from_row_stride;
  int64_t to_matrix_stride;
  int64_t from_matrix_stride;
  // 1, 2 or 4.
  int element_bytes;
};

template <int kBytes>
DT_HOST_DEVICE void TransposeSquare(const Transposition& work, int64_t block, int thread) {
  using Vector = Lanes<uint32_t, 4>;
  constexpr int kSide = kWidestAccess / kBytes, kPerWord = 4 / kBytes;
  const int64_t band = block / work.blocks_across(), matrix = band / work.blocks_down();
  // A warp takes 4 by 8 squares, so it reads runs of 128 bytes and writes runs of 64.
  const int64_t row = (band - matrix * work.blocks_down()) * kSquaresPerBlockSide +
                      thread / 64 * 4 + thread / 8 % 4;
  const int64_t column = (block - band * work.blocks_across()) * kSquaresPerBlockSide +
                         thread / 32 % 2 * 8 + thread % 8;
  if (row >= work.rows || column >= work.columns) return;
  const std::byte* const from = work.from + matrix * work.from_matrix_stride +
                                row * kSide * work.from_row_stride + column * kWidestAccess;
  std::byte* const to = work.to + matrix * work.to_matrix_stride +
                        column * kSide * work.to_row_stride + row * kWidestAccess;
  Vector square[kSide];
  DT_UNROLL
  for (int i = 0; i < kSide; ++i)
    square[i] = *reinterpret_cast<const Vector*>(from + i * work.from_row_stride);
  DT_UNROLL
  for (int j = 0; j < kSide; ++j) {
    Vector turned = {};
    DT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      const uint32_t element =
          square[i].values[j / kPerWord] >> 8 * kBytes * (j % kPerWord) & ~0u >> (32 - 8 * kBytes);
      turned.values[i / kPerWord] |= element << 8 * kBytes * (i % kPerWord);
    }
    *reinterpret_cast<Vector*>(to + j * work.to_row_stride) = turned;
  }
}

}  // namespace dtensor::cuda
