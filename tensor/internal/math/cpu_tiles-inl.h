// Products of f32 tiles that fit the nearest caches, for cpu_kernels.cc.

// The sums of a micro-kernel fill most of the registers: 16 of them, or 32 with AVX-512.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;

// One factor's elements are broadcast, so it may lie either way.
struct Factor {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
};

// Rows of whole vectors.
template <typename T>
struct Rows {
  T* operator[](int64_t row) const { return data + row * pitch; }
  operator Rows<const T>() const { return {data, pitch}; }
  Factor AsFactor() const { return {data, pitch, 1}; }
  Factor Transposed() const { return {data, 1, pitch}; }

  T* data;
  int64_t pitch;
};

template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyMicroTile(Rows<float> out, Factor a, Rows<const float> b, int64_t depth,
                                    bool accumulates) {
  Vector sums[kRows][kVectors];
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) sums[row][i] = hn::Zero(kTag);
  }
  HWY_UNROLL(2)
  for (int64_t level = 0; level < depth; ++level, a.data += a.depth_stride, b.data += b.pitch) {
    Vector columns[kVectors];
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) columns[i] = hn::LoadU(kTag, b.data + i * kLanes);
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const Vector factor = hn::Set(kTag, a.data[row * a.row_stride]);
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i)
        sums[row][i] = hn::MulAdd(factor, columns[i], sums[row][i]);
    }
  }
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) {
      float* at = out[row] + i * kLanes;
      hn::StoreU(accumulates ? sums[row][i] + hn::LoadU(kTag, at) : sums[row][i], kTag, at);
    }
  }
}

template <int kVectors>
DT_KERNEL void MultiplyPanel(Rows<float> out, Factor a, Rows<const float> b, int64_t rows,
                             int64_t depth, bool accumulates) {
  const auto take = [&](auto count) DT_STEP {
    for (; rows >= count; rows -= count, out.data = out[count], a.data += count * a.row_stride)
      MultiplyMicroTile<count, kVectors>(out, a, b, depth, accumulates);
  };
  take(std::integral_constant<int, kTileRows>());
  take(std::integral_constant<int, 4>());
  take(std::integral_constant<int, 1>());
}

// `columns` is rounded up to whole vectors.
HWY_NOINLINE void MultiplyTile(Rows<float> out, Factor a, Rows<const float> b, int64_t rows,
                               int64_t columns, int64_t depth, bool accumulates) {
  int64_t at = 0;
  for (; at + (kTileVectors - 1) * kLanes < columns; at += kTileVectors * kLanes) {
    MultiplyPanel<kTileVectors>({out.data + at, out.pitch}, a, {b.data + at, b.pitch}, rows, depth,
                                accumulates);
  }
  for (; at < columns; at += kLanes)
    MultiplyPanel<1>({out.data + at, out.pitch}, a, {b.data + at, b.pitch}, rows, depth,
                     accumulates);
}
