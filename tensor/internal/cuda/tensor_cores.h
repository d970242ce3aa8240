#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "dtensor/tensor/internal/math/launch.h"

// Matrices of 16-bit floats in shared memory, and their products on the tensor cores. A block has
// four warps, and each holds 16 rows of a result in its registers.
namespace dtensor::cuda {

inline constexpr int kTileRows = 64;
inline constexpr int kTileThreads = 128;

#define DT_TILE __device__ __forceinline__

DT_TILE int Lane() { return threadIdx.x % 32; }
DT_TILE int FirstRowOfWarp() { return threadIdx.x / 32 * 16; }

// A thread's f32 elements of its warp's rows. It has two rows, and two of every eight columns. The
// four threads that share a row are neighbours.
template <int kColumns>
struct Fragment {
  static DT_TILE int RowOf(int row) { return FirstRowOfWarp() + Lane() / 4 + 8 * row; }

  // Calls visit(its row 0 or 1, the column, two elements that start there).
  template <typename Visit>
  DT_TILE void ForEachPair(Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
#pragma unroll
      for (int row = 0; row < 2; ++row) visit(row, 8 * i + Lane() % 4 * 2, pairs[i][row]);
    }
  }

  // The same, with the elements of `other` too.
  template <typename Visit>
  DT_TILE void ForEachPairWith(Fragment& other, Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        visit(row, 8 * i + Lane() % 4 * 2, pairs[i][row], other.pairs[i][row]);
    }
  }

  float2 pairs[kColumns / 8][2] = {};
};

template <typename Combine>
DT_TILE float FoldRow(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(0xffffffff, value, 1));
  return combine(value, __shfl_xor_sync(0xffffffff, value, 2));
}

// Starts a copy to shared memory, or with `is_there` false, writes zeros and reads nothing.
template <int kBytes>
DT_TILE void StartCopy(uint32_t to, int64_t from, bool is_there) {
  const int read = is_there ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(read),
                 "n"(kBytes)
                 : "memory");
  }
}

// For the copies of all the block's threads. No thread still reads what it read before.
DT_TILE void AwaitCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <math::Element kElement>
DT_TILE uint32_t Narrow(float2 pair) {
  if constexpr (kElement == math::Element::kF16) {
    const __half2_raw raw = __float22half2_rn(pair);
    return raw.x | uint32_t{raw.y} << 16;
  } else {
    const __nv_bfloat162_raw raw = __float22bfloat162_rn(pair);
    return raw.x | uint32_t{raw.y} << 16;
  }
}

// kTileRows rows of kWidth elements.
template <math::Element kElement, int kWidth>
class Tile {
 public:
  static constexpr int kBytes = kTileRows * kWidth * 2;

  DT_TILE explicit Tile(uint32_t address) : address_(address) {}

  // Starts to copy `rows` rows of `width` elements, and pads them with zeros.
  DT_TILE void Fetch(int64_t first, int64_t stride, int rows, int width) const {
    constexpr int kVectors = kWidth / 8, kRowsAtOnce = kTileThreads / kVectors;
    const int vector = threadIdx.x % kVectors, row = threadIdx.x / kVectors;
    if (8 * vector >= width) rows = 0;
    int64_t from = first + row * stride + 16 * vector;
#pragma unroll
    for (int done = 0; done < kTileRows; done += kRowsAtOnce, from += kRowsAtOnce * stride)
      StartCopy<16>(At(row, vector) + done * kWidth * 2, from, row + done < rows);
  }

  // The warp's rows of this tile, times the transpose of `other`.
  DT_TILE Fragment<kTileRows> TimesTransposed(const Tile& other) const {
    Fragment<kTileRows> product;
#pragma unroll
    for (int vector = 0; vector < kWidth / 8; vector += 2) {
      const uint4 a = Load<false>(At(FirstRowOfWarp() + Lane() % 16, vector + Lane() / 16));
      const uint32_t first = other.At(Lane() % 8 + Lane() / 16 * 8, vector + Lane() / 8 % 2);
#pragma unroll
      for (int i = 0; i < kTileRows / 8; i += 2) {
        const uint4 b = Load<false>(first + 8 * i * kWidth * 2);
        Multiply(product.pairs[i], a, b.x, b.y);
        Multiply(product.pairs[i + 1], a, b.z, b.w);
      }
    }
    return product;
  }

  // Adds `weights`, rounded to 16 bits, times this tile.
  DT_TILE void AddWeighted(Fragment<kWidth>& sums, const Fragment<kTileRows>& weights) const {
#pragma unroll
    for (int i = 0; i < kTileRows / 8; i += 2) {
      const uint4 a = {Narrow<kElement>(weights.pairs[i][0]), Narrow<kElement>(weights.pairs[i][1]),
                       Narrow<kElement>(weights.pairs[i + 1][0]),
                       Narrow<kElement>(weights.pairs[i + 1][1])};
#pragma unroll
      for (int vector = 0; vector < kWidth / 8; vector += 2) {
        const uint4 b = Load<true>(At(Lane() % 16, vector + Lane() / 16) + 8 * i * kWidth * 2);
        Multiply(sums.pairs[vector], a, b.x, b.y);
        Multiply(sums.pairs[vector + 1], a, b.z, b.w);
      }
    }
  }

 private:
  // The xor puts the same vector of eight rows in different banks.
  DT_TILE uint32_t At(int row, int vector) const {
    return address_ + row * kWidth * 2 + (vector ^ row % 8) * 16;
  }

  // Four matrices of 8×8, of which each lane gives one row's address.
  template <bool kTransposes>
  static DT_TILE uint4 Load(uint32_t row) {
    uint4 to;
    if constexpr (kTransposes) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "r"(row));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "r"(row));
    }
    return to;
  }

  // Adds a 16×16 matrix times a 16×8 one.
  static DT_TILE void Multiply(float2 (&sums)[2], uint4 a, uint32_t b_top, uint32_t b_bottom) {
#define DT_MMA(type)                                                                \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type               \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"                 \
               " {%0, %1, %2, %3};"                                                 \
               : "+f"(sums[0].x), "+f"(sums[0].y), "+f"(sums[1].x), "+f"(sums[1].y) \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_top), "r"(b_bottom))
    if constexpr (kElement == math::Element::kF16) {
      DT_MMA("f16");
    } else {
      DT_MMA("bf16");
    }
#undef DT_MMA
  }

  const uint32_t address_;
};

}  // namespace dtensor::cuda
