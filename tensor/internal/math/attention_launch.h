#pragma once

#include "dtensor/tensor/internal/math/launch.h"

// One pass of attention on a GPU's tensor cores, as plain data. attention.h says what it computes.
// nvcc reads this file, so it includes nothing heavy.
namespace dtensor::math {

struct AttentionLaunch {
  static constexpr int kWidest = 128;

  // Rows are contiguous, and they, their strides and their lengths are multiples of 16 bytes.
  struct Heads {
    int64_t address;
    int64_t batch_stride;
    int64_t head_stride;
    int64_t position_stride;
  };
  struct alignas(8) Keys {
    int32_t begin;
    int32_t end;
  };

  // Of the inputs: bf16 or f16.
  Element element;
  bool is_backward;
  bool continues;
  bool is_out_f32;
  int32_t batch;
  int32_t heads;
  int32_t key_heads;
  int32_t query_count;
  int32_t key_count;
  int32_t width;
  int32_t value_width;
  float scale;

  // `out` is the result going forward, and its gradient going backward.
  Heads queries;
  Heads keys;
  Heads values;
  Heads out;
  Heads of_queries;
  Heads of_keys;
  Heads of_values;
  float* log_sums;
  const float* products;
  const Keys* seen;
  // May be null.
  const float* key_bias;
  // From one of the batch to the next, in elements.
  int64_t seen_stride;
  int64_t key_bias_stride;
};

}  // namespace dtensor::math
