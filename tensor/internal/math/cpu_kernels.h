#pragma once

#include "dtensor/tensor/internal/math/launch.h"

namespace dtensor::math {

// Runs tasks `first` up to `end` on this thread, with the widest vectors that the CPU has.
void RunOnCpu(const Launch& launch, int64_t first, int64_t end);

// See thin_product.h. `a` and `b` are both f32 or both bf16. Either b's rows are contiguous, or its
// columns and a's rows are.
struct ThinProduct {
  static constexpr int64_t kMostRows = 16;

  // Strides are in bytes.
  struct Matrices {
    int64_t address = 0;
    int64_t matrix_stride = 0;
    int64_t row_stride = 0;
    int64_t column_stride = 0;
    Element element;
  };

  Matrices out;
  Matrices a;
  Matrices b;
  Matrices bias;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  bool accumulates;
};

// Writes columns `first` to `end`, counted through all the matrices.
void RunOnCpu(const ThinProduct& product, int64_t first, int64_t end);

}  // namespace dtensor::math
