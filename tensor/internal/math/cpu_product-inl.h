// ThinProduct in Highway vectors, for cpu_kernels.cc. Each sum's order depends on the depth alone.

// A core reads memory fastest from several places that lie far apart.
constexpr int kStreams = 8;
// The sums of one tile, which stay in the nearest cache.
constexpr int64_t kTileSums = 4096;
// A tile of b that is no larger stays in the nearest cache too, so it can be read again for each
// block of rows, whose sums are then kept in registers.
constexpr int64_t kCachedBytes = 16 << 10;
constexpr int kBlockRows = 8;

DT_KERNEL Vector Widened(const float* at) { return hn::LoadU(kTag, at); }
DT_KERNEL Vector Widened(const float* at, int64_t count) { return hn::LoadN(kTag, at, count); }
DT_KERNEL Vector Widened(const hwy::bfloat16_t* at) {
  return hn::PromoteTo(kTag, hn::LoadU(kBFloatTag, at));
}
DT_KERNEL Vector Widened(const hwy::bfloat16_t* at, int64_t count) {
  return hn::PromoteTo(kTag, hn::LoadN(kBFloatTag, at, count));
}

// Calls `visit(at)` for whole vectors, and `visit(at, count)` for the rest.
template <typename Visit>
DT_KERNEL void ForEachVector(int64_t length, Visit visit) {
  int64_t at = 0;
  for (; at + kLanes <= length; at += kLanes) visit(at);
  if (at < length) visit(at, length - at);
}

// Some columns of one matrix of the result.
template <typename T>
class Tile {
 public:
  DT_KERNEL Tile(const ThinProduct& product, int64_t matrix, int64_t first, int64_t width)
      : product_(product),
        matrix_(matrix),
        first_(first),
        width_(width),
        pitch_(hwy::RoundUpTo(width, kLanes)) {}

  DT_KERNEL void Run() {
    if (product_.b.column_stride == sizeof(T)) {
      const bool is_cached = product_.depth * width_ * int64_t{sizeof(T)} <= kCachedBytes;
      int64_t row = 0;
      for (; is_cached && row + kBlockRows <= product_.rows; row += kBlockRows) SumBlock(row);
      std::fill(sums_ + row * pitch_, sums_ + product_.rows * pitch_, 0.0f);
      const int64_t apart = product_.depth / kStreams;
      for (int64_t level = 0; level < apart; ++level) AddRows<kStreams>(row, level, apart);
      for (int64_t level = apart * kStreams; level < product_.depth; ++level)
        AddRows<1>(row, level, 0);
    } else {
      const int64_t apart = width_ / kStreams;
      for (int64_t column = 0; column < apart; ++column) DotColumns<kStreams>(column, apart);
      for (int64_t column = apart * kStreams; column < width_; ++column) DotColumns<1>(column, 0);
    }
    const Stream bias = RowOf(product_.bias, 0, first_);
    for (int64_t row = 0; row < product_.rows; ++row) {
      const Stream out = RowOf(product_.out, row, first_);
      const Stream sums =
          Row{reinterpret_cast<int64_t>(sums_ + row * pitch_), sizeof(float), Element::kF32};
      for (Lanes at(width_); at; ++at) {
        const Reals sum = at.Load(sums) + at.Load(bias);
        at.Store(out, product_.accumulates ? sum + at.Load(out) : sum);
      }
    }
  }

 private:
  DT_KERNEL Row RowOf(const ThinProduct::Matrices& of, int64_t row, int64_t column) const {
    return {
        of.address + matrix_ * of.matrix_stride + row * of.row_stride + column * of.column_stride,
        of.column_stride, of.element};
  }
  DT_KERNEL const T* At(const ThinProduct::Matrices& of, int64_t row, int64_t column) const {
    return &RowOf(of, row, column).template At<T>(0);
  }

  // Adds kCount rows of b, each times its element of a.
  template <int kCount>
  DT_KERNEL void AddRows(int64_t first_row, int64_t level, int64_t apart) {
    const T* weights = At(product_.b, level, first_);
    const int64_t gap = apart * product_.b.row_stride / static_cast<int64_t>(sizeof(T));
    for (int64_t row = first_row; row < product_.rows; ++row) {
      Vector factors[kCount];
      HWY_UNROLL(8)
      for (int i = 0; i < kCount; ++i)
        factors[i] =
            hn::Set(kTag, hwy::ConvertScalarTo<float>(*At(product_.a, row, level + i * apart)));
      float* sums = sums_ + row * pitch_;
      ForEachVector(width_, [&](int64_t at, auto... count) HWY_ATTR {
        Vector sum = hn::Load(kTag, sums + at);
        HWY_UNROLL(8)
        for (int i = 0; i < kCount; ++i)
          sum = hn::MulAdd(factors[i], Widened(weights + i * gap + at, count...), sum);
        hn::Store(sum, kTag, sums + at);
      });
    }
  }

  // It adds in the order of AddRows.
  DT_KERNEL void SumBlock(int64_t first_row) {
    const int64_t apart = product_.depth / kStreams;
    ForEachVector(width_, [&](int64_t at, auto... count) HWY_ATTR {
      Vector sums[kBlockRows] = {};
      const auto add = [&](int64_t level) DT_STEP {
        const Vector weights = Widened(At(product_.b, level, first_) + at, count...);
        HWY_UNROLL(8)
        for (int row = 0; row < kBlockRows; ++row) {
          const float factor = hwy::ConvertScalarTo<float>(*At(product_.a, first_row + row, level));
          sums[row] = hn::MulAdd(hn::Set(kTag, factor), weights, sums[row]);
        }
      };
      for (int64_t level = 0; level < apart; ++level) {
        for (int i = 0; i < kStreams; ++i) add(level + i * apart);
      }
      for (int64_t level = apart * kStreams; level < product_.depth; ++level) add(level);
      HWY_UNROLL(8)
      for (int row = 0; row < kBlockRows; ++row)
        hn::Store(sums[row], kTag, sums_ + (first_row + row) * pitch_ + at);
    });
  }

  template <int kCount>
  DT_KERNEL void DotColumns(int64_t column, int64_t apart) {
    const T* weights = At(product_.b, 0, first_ + column);
    const int64_t gap = apart * product_.b.column_stride / static_cast<int64_t>(sizeof(T));
    for (int64_t row = 0; row < product_.rows; ++row) {
      const T* values = At(product_.a, row, 0);
      Vector sums[kCount] = {};
      ForEachVector(product_.depth, [&](int64_t at, auto... count) HWY_ATTR {
        const Vector value = Widened(values + at, count...);
        HWY_UNROLL(8)
        for (int i = 0; i < kCount; ++i)
          sums[i] = hn::MulAdd(value, Widened(weights + i * gap + at, count...), sums[i]);
      });
      HWY_UNROLL(8)
      for (int i = 0; i < kCount; ++i)
        sums_[row * pitch_ + column + i * apart] = hn::ReduceSum(kTag, sums[i]);
    }
  }

  const ThinProduct product_;
  const int64_t matrix_;
  const int64_t first_;
  const int64_t width_;
  const int64_t pitch_;
  HWY_ALIGN float sums_[kTileSums];
};

void MultiplyColumns(const ThinProduct& product, int64_t first, int64_t end) {
  const int64_t widest = kTileSums / product.rows / kLanes * kLanes;
  while (first < end) {
    const int64_t matrix = first / product.columns, column = first % product.columns;
    const int64_t width = std::min({widest, product.columns - column, end - first});
    if (product.a.element == Element::kF32) {
      Tile<float>(product, matrix, column, width).Run();
    } else {
      Tile<hwy::bfloat16_t>(product, matrix, column, width).Run();
    }
    first += width;
  }
}
