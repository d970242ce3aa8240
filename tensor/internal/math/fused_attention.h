#pragma once

#include "dtensor/tensor/box.h"
#include "dtensor/tensor/internal/math/row.h"

// Attention in one kernel, on a CPU, for one key head. Scores exist only a tile at a time.
namespace dtensor::math {

struct FusedAttention {
  // The queries that share a tile.
  static constexpr int64_t kBlock = 64;

  // Strides are in bytes.
  struct Heads {
    Row At(int64_t head, int64_t position) const {
      return {first.address + head * head_stride + position * position_stride, first.step,
              first.element};
    }

    Row first;
    int64_t head_stride;
    int64_t position_stride;
  };

  // As in attention.h. `out` is the result going forward, and its gradient going backward.
  Heads queries;
  Heads keys;
  Heads values;
  Heads out;
  Heads of_queries = {};
  Heads of_keys = {};
  Heads of_values = {};
  float* log_sums;
  const float* products = nullptr;
  const Range* seen;
  const float* key_bias;

  int64_t heads;
  int64_t query_count;
  int64_t key_count;
  int64_t width;
  int64_t value_width;
  float scale;
  bool continues = false;
  // Of the blocks of all heads, it takes every `shares`-th from number `share`.
  int64_t share;
  int64_t shares;
};

// The floats that it needs to work in.
int64_t ScratchFor(const FusedAttention& task, bool is_backward);
void RunForward(const FusedAttention& task, float* scratch);
void RunBackward(const FusedAttention& task, float* scratch);

}  // namespace dtensor::math
