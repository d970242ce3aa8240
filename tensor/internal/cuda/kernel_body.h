#pragma once

#include <cstddef>
#include <cstdint>

#include "dtensor/tensor/internal/cuda/elements.h"

// The one kernel: it fills, copies or reduces any number of strided boxes. Each block takes one
// tile of one task's bytes, counted in row-major order, so neighbouring threads touch neighbouring
// memory.
namespace dtensor::cuda {

inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kWidestAccess = 16;
// A thread loads this much before its first store, to hide the latency.
inline constexpr int kBytesInFlight = 64;
inline constexpr uint64_t kTileBytes = kThreadsPerBlock * kBytesInFlight;
// Beside the contiguous one. They are listed innermost first.
inline constexpr int kOuterDims = 3;

// Addresses change from call to call, so a task names them by their place in a list of bases.
struct Operand {
  int64_t base;
  // In bytes.
  int64_t offset;
  int64_t strides[kOuterDims];
};

// Tasks with equally many tiles are a team, whose blocks take a tile of each in turn. They often
// cut the same rows, which are then read or written once, while they are in the cache.
struct Task {
  // Of its team.
  int64_t first_block;
  uint64_t bytes;
  uint64_t row_bytes;
  uint64_t sizes[kOuterDims];
  // With no source, the eight bytes to repeat. For avg, the divisor.
  uint64_t constant;
  // The destination, and then the sources.
  int32_t first_operand;
  int32_t sources;
  int32_t place_in_team;
  uint8_t outer_dims;
  // The low bits of every offset, stride and row length, or-ed together.
  uint8_t misalignment;
  bool reduces;
  Element element;
  Combination combination;
};

// What a launch works on. The tasks are in the order of their blocks.
struct Grid {
  const Task* tasks;
  int task_count;
  const Operand* operands;
  std::byte* const* bases;
};

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Lanes {
  T values[kCount];
};

// Where a byte is, in a task with at most kDims outer dims.
template <int kDims>
struct Position {
  DT_HOST_DEVICE Position(const Task& task, uint64_t byte) : column(byte) {
    if (task.outer_dims == 0) return;
    uint64_t row = byte / task.row_bytes;
    column = byte - row * task.row_bytes;
    DT_UNROLL
    for (int dim = 0; dim < kDims; ++dim) {
      const bool has_more = dim + 1 < kDims && dim + 1 < task.outer_dims;
      const uint64_t outer = has_more ? row / task.sizes[dim] : 0;
      index[dim] = static_cast<int64_t>(row - outer * task.sizes[dim]);
      row = outer;
    }
  }

  // A sum with carries, since a division for each access would cost more than the access.
  DT_HOST_DEVICE void Advance(const Task& task, const Position& step) {
    column += step.column;
    bool carries = column >= task.row_bytes;
    if (carries) column -= task.row_bytes;
    DT_UNROLL
    for (int dim = 0; dim < kDims; ++dim) {
      const auto size = static_cast<int64_t>(task.sizes[dim]);
      index[dim] += step.index[dim] + (carries ? 1 : 0);
      carries = dim + 1 < kDims && dim + 1 < task.outer_dims && index[dim] >= size;
      if (carries) index[dim] -= size;
    }
  }

  template <typename T>
  DT_HOST_DEVICE T* In(const Operand& operand, std::byte* base) const {
    int64_t offset = operand.offset + static_cast<int64_t>(column);
    DT_UNROLL
    for (int dim = 0; dim < kDims; ++dim) offset += index[dim] * operand.strides[dim];
    std::byte* address = base + offset;
#if defined(__CUDA_ARCH__)
    __builtin_assume(__isGlobal(address));
#endif
    return reinterpret_cast<T*>(address);
  }

  uint64_t column;
  int64_t index[kDims] = {};
};

// One thread's share of one tile.
class Worker {
 public:
  DT_HOST_DEVICE Worker(const Grid& grid, int64_t block, int thread)
      : Worker(grid, FindTile(grid, block), thread) {}

  // A kernel for copies alone needs fewer registers.
  template <bool kMayReduce>
  DT_HOST_DEVICE void Run() const {
    uintptr_t low_bits = task_.misalignment | kWidestAccess;
    for (int operand = 0; operand <= task_.sources; ++operand) {
      low_bits |= reinterpret_cast<uintptr_t>(bases_[operands_[operand].base]);
    }
    const auto width = static_cast<int>(low_bits & (~low_bits + 1));
    if constexpr (kMayReduce) {
      if (task_.reduces) return ReduceAny(width == kWidestAccess);
    }
    switch (width) {
      case 1:
        return Move<uint8_t, 1>();
      case 2:
        return Move<uint16_t, 1>();
      case 4:
        return Move<uint32_t, 1>();
      case 8:
        return Move<uint64_t, 1>();
      default:
        return Move<uint64_t, 2>();
    }
  }

 private:
  struct Tile {
    const Task* task;
    uint32_t number;
  };

  DT_HOST_DEVICE Worker(const Grid& grid, Tile tile, int thread)
      : task_(*tile.task),
        operands_(grid.operands + task_.first_operand),
        bases_(grid.bases),
        begin_(tile.number * kTileBytes),
        end_(begin_ + kTileBytes < task_.bytes ? begin_ + kTileBytes : task_.bytes),
        thread_(thread) {}

  static DT_HOST_DEVICE Tile FindTile(const Grid& grid, int64_t block) {
    const Task* last = grid.tasks + grid.task_count - 1;
    // The last team has the largest tasks, and so most of the blocks.
    if (block < last->first_block) {
      int low = 0;
      for (int high = grid.task_count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (grid.tasks[middle].first_block <= block ? low : high) = middle;
      }
      last = grid.tasks + low;
    }
    const auto turn = static_cast<uint32_t>(block - last->first_block);
    const auto team = static_cast<uint32_t>(last->place_in_team) + 1;
    return {last - last->place_in_team + turn % team, turn / team};
  }

  template <typename Word, int kCount>
  DT_HOST_DEVICE void Move() const {
    using Vector = Lanes<Word, kCount>;
    constexpr int kLoads = kBytesInFlight / (sizeof(Vector) < 4 ? 4 : sizeof(Vector));
    // Positions in more dims need the registers.
    task_.outer_dims <= 1 ? MoveVectors<Vector, 1, kLoads>()
                          : MoveVectors<Vector, kOuterDims, kLoads / 2>();
  }

  template <typename Vector, int kDims, int kLoads>
  DT_HOST_DEVICE void MoveVectors() const {
    constexpr int kStep = kThreadsPerBlock * sizeof(Vector);
    // Copies, which the stores below provably don't change.
    const Operand to = operands_[0];
    const Operand from = operands_[task_.sources];
    std::byte* const to_base = bases_[to.base];
    std::byte* const from_base = bases_[from.base];
    Vector pattern;
    DT_UNROLL
    for (auto& word : pattern.values)
      word = static_cast<std::remove_reference_t<decltype(word)>>(task_.constant);
    const uint64_t first = begin_ + thread_ * sizeof(Vector);
    const Position<kDims> step(task_, kStep);
    Position<kDims> written(task_, first), read = written;
    for (auto left = static_cast<int>(end_ - first); left > 0; left -= kLoads * kStep) {
      Vector values[kLoads];
      DT_UNROLL
      for (int i = 0; i < kLoads; ++i, read.Advance(task_, step)) {
        values[i] = pattern;
        if (task_.sources != 0 && i * kStep < left)
          values[i] = *read.template In<const Vector>(from, from_base);
      }
      DT_UNROLL
      for (int i = 0; i < kLoads; ++i, written.Advance(task_, step)) {
        if (i * kStep < left) *written.template In<Vector>(to, to_base) = values[i];
      }
    }
  }

  // The destination may be one of the sources.
  template <typename Format, int kCount>
  DT_HOST_DEVICE void ReduceLanes() const {
    using Wide = typename Format::Wide;
    using Vector = Lanes<typename Format::Stored, kCount>;
    for (uint64_t at = begin_ + thread_ * sizeof(Vector); at < end_;
         at += kThreadsPerBlock * sizeof(Vector)) {
      const Position<kOuterDims> position(task_, at);
      Vector vector = *position.template In<const Vector>(operands_[1], bases_[operands_[1].base]);
      Wide totals[kCount];
      DT_UNROLL
      for (int i = 0; i < kCount; ++i) totals[i] = Format::Widen(vector.values[i]);
      for (int source = 2; source <= task_.sources; ++source) {
        vector =
            *position.template In<const Vector>(operands_[source], bases_[operands_[source].base]);
        DT_UNROLL
        for (int i = 0; i < kCount; ++i) {
          totals[i] = Combine(task_.combination, totals[i], Format::Widen(vector.values[i]));
        }
      }
      DT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if constexpr (std::is_floating_point_v<Wide>) {
          if (task_.combination == Combination::kAvg)
            totals[i] /= static_cast<Wide>(task_.constant);
        }
        if constexpr (std::is_same_v<Wide, float>) totals[i] = AsComputed(totals[i]);
        vector.values[i] = Format::Narrow(totals[i]);
      }
      *position.template In<Vector>(operands_[0], bases_[operands_[0].base]) = vector;
    }
  }

  template <typename Format>
  DT_HOST_DEVICE void Reduce(bool is_aligned) const {
    constexpr int kCount = kWidestAccess / sizeof(typename Format::Stored);
    is_aligned ? ReduceLanes<Format, kCount>() : ReduceLanes<Format, 1>();
  }

  DT_HOST_DEVICE void ReduceAny(bool is_aligned) const {
    switch (task_.element) {
      case Element::kF64:
        return Reduce<Native<double>>(is_aligned);
      case Element::kF32:
        return Reduce<Native<float>>(is_aligned);
      case Element::kF16:
        return Reduce<F16>(is_aligned);
      case Element::kBF16:
        return Reduce<BF16>(is_aligned);
      case Element::kE4M3:
        return Reduce<E4M3>(is_aligned);
      case Element::kE5M2:
        return Reduce<E5M2>(is_aligned);
      case Element::kI64:
        return Reduce<Native<int64_t>>(is_aligned);
      case Element::kI32:
        return Reduce<Native<int32_t>>(is_aligned);
      case Element::kI16:
        return Reduce<Native<int16_t>>(is_aligned);
      case Element::kI8:
        return Reduce<Native<int8_t>>(is_aligned);
      case Element::kU8:
        return Reduce<Native<uint8_t>>(is_aligned);
    }
  }

  const Task task_;
  const Operand* const operands_;
  std::byte* const* const bases_;
  const uint64_t begin_;
  const uint64_t end_;
  const int thread_;
};

}  // namespace dtensor::cuda
