// What math/bodies-inl.h needs, for a GPU thread that takes kWidth neighbouring elements. With more
// than one, every row either has one value, or is contiguous, aligned to 16 bytes and a multiple of
// kWidth long. math_variants.h lists the dtypes for which that is compiled.

template <typename T>
struct Pack {
  Pack() = default;
  DT_KERNEL Pack(T value) {
    DT_UNROLL
    for (T& lane : lanes) lane = value;
  }

  T lanes[kWidth];
};
using Reals = Pack<float>;
using Mask = Pack<bool>;

template <typename Result, typename Compute>
DT_KERNEL Result EachLane(Compute compute) {
  Result result;
  DT_UNROLL
  for (int i = 0; i < kWidth; ++i) result.lanes[i] = compute(i);
  return result;
}

#define DT_LANEWISE(Result, expression)                         \
  {                                                             \
    return EachLane<Result>([&](int i) { return expression; }); \
  }
// clang-format off
DT_KERNEL Reals operator+(Reals a, Reals b) DT_LANEWISE(Reals, a.lanes[i] + b.lanes[i])
DT_KERNEL Reals operator-(Reals a, Reals b) DT_LANEWISE(Reals, a.lanes[i] - b.lanes[i])
DT_KERNEL Reals operator*(Reals a, Reals b) DT_LANEWISE(Reals, Product(a.lanes[i], b.lanes[i]))
DT_KERNEL Reals operator/(Reals a, Reals b) DT_LANEWISE(Reals, a.lanes[i] / b.lanes[i])
DT_KERNEL Reals operator-(Reals a) DT_LANEWISE(Reals, -a.lanes[i])
DT_KERNEL Mask operator<(Reals a, Reals b) DT_LANEWISE(Mask, a.lanes[i] < b.lanes[i])
DT_KERNEL Mask operator>(Reals a, Reals b) DT_LANEWISE(Mask, a.lanes[i] > b.lanes[i])
DT_KERNEL Mask operator<=(Reals a, Reals b) DT_LANEWISE(Mask, a.lanes[i] <= b.lanes[i])
DT_KERNEL Mask operator==(Reals a, Reals b) DT_LANEWISE(Mask, a.lanes[i] == b.lanes[i])
DT_KERNEL Mask IsNan(Reals a) DT_LANEWISE(Mask, std::isnan(a.lanes[i]))
DT_KERNEL Reals Select(Mask mask, Reals a, Reals b)
    DT_LANEWISE(Reals, mask.lanes[i] ? a.lanes[i] : b.lanes[i])
DT_KERNEL Reals Abs(Reals a) DT_LANEWISE(Reals, fabsf(a.lanes[i]))
DT_KERNEL Reals Sqrt(Reals a) DT_LANEWISE(Reals, sqrtf(a.lanes[i]))
DT_KERNEL Reals Exp(Reals a) DT_LANEWISE(Reals, expf(a.lanes[i]))
// clang-format on
#undef DT_LANEWISE

    // For long functions: one copy of the code, through which the lanes rotate. Indexing them
    // instead would move them from registers to memory.
    template <typename Compute>
    DT_KERNEL Reals InTurn(Reals a, Reals b, Compute compute) {
  DT_NO_UNROLL
  for (int turn = 0; turn < kWidth; ++turn) {
    const float result = compute(a.lanes[0], b.lanes[0]);
    DT_UNROLL
    for (int i = 1; i < kWidth; ++i) a.lanes[i - 1] = a.lanes[i], b.lanes[i - 1] = b.lanes[i];
    a.lanes[kWidth - 1] = result;
  }
  return a;
}

DT_KERNEL Reals Log(Reals a) {
  return InTurn(a, 0, [](float x, float) { return logf(x); });
}
DT_KERNEL Reals Sin(Reals a) {
  return InTurn(a, 0, [](float x, float) { return sinf(x); });
}
DT_KERNEL Reals Cos(Reals a) {
  return InTurn(a, 0, [](float x, float) { return cosf(x); });
}
DT_KERNEL Reals Tanh(Reals a) {
  return InTurn(a, 0, [](float x, float) { return tanhf(x); });
}
DT_KERNEL Reals Pow(Reals a, Reals b) {
  return InTurn(a, b, [](float x, float y) { return powf(x, y); });
}

// Without their signs, floats are ordered as integers, with NaN above infinity.
DT_KERNEL Reals LargerMagnitude(Reals total, Reals x) {
  return EachLane<Reals>([&](int i) {
    const auto old = formats::BitCast<uint32_t>(total.lanes[i]);
    const uint32_t bits = formats::BitCast<uint32_t>(x.lanes[i]) & 0x7fffffff;
    return formats::BitCast<float>(bits > old ? bits : old);
  });
}

template <typename Combine>
DT_KERNEL float FoldLanes(Reals values, Combine combine) {
  float total = values.lanes[0];
  DT_UNROLL
  for (int i = 1; i < kWidth; ++i) total = combine(total, values.lanes[i]);
  return GroupFold(total, combine);
}
DT_KERNEL float GroupSum(Reals values) {
  return FoldLanes(values, [](float a, float b) { return a + b; });
}
DT_KERNEL float GroupMax(Reals values) {
  return FoldLanes(values, [](float a, float b) { return a > b || std::isnan(a) ? a : b; });
}

struct Stream : Row {
  DT_KERNEL Stream(const Row& row) : Row(row), repeated(kWidth > 1 && step == 0 ? Real() : 0) {}

  float repeated;
};
using Float8Stream = Stream;

// A thread's elements of a row as they lie in memory, in pairs, which the GPU converts at once.
template <typename Pair>
class Pairs {
 public:
  Pairs() = default;
  DT_KERNEL Pairs(const Row& row, int64_t at) {
    DT_UNROLL
    for (int i = 0; i < kVectors; ++i)
      vectors_[i] = LoadVector(row.At<std::byte>(at + i * kElementsPerVector));
  }

  template <typename Widen>
  DT_KERNEL Reals Widened(Widen widen) const {
    Reals values;
    DT_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      Pair pair;
      memcpy(&pair, reinterpret_cast<const char*>(vectors_) + i * sizeof(Pair), sizeof(Pair));
      const float2 wide = widen(pair);
      values.lanes[2 * i] = wide.x;
      values.lanes[2 * i + 1] = wide.y;
    }
    return values;
  }

  template <typename Narrow>
  static DT_KERNEL void Store(const Row& row, int64_t at, const Reals& values, Narrow narrow) {
    Pairs pairs;
    DT_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      const Pair pair = narrow(float2{formats::AsComputed(values.lanes[2 * i]),
                                      formats::AsComputed(values.lanes[2 * i + 1])});
      memcpy(reinterpret_cast<char*>(pairs.vectors_) + i * sizeof(Pair), &pair, sizeof(Pair));
    }
    DT_UNROLL
    for (int i = 0; i < kVectors; ++i)
      StoreVector(row.At<std::byte>(at + i * kElementsPerVector), pairs.vectors_[i]);
  }

 private:
  static constexpr int kElementsPerVector = 2 * sizeof(uint4) / sizeof(Pair);
  static constexpr int kVectors = (kWidth + kElementsPerVector - 1) / kElementsPerVector;

  uint4 vectors_[kVectors];
};

// For a row of bf16 or f16.
DT_KERNEL float2 WidenHalves(const Row& row, uint32_t pair) {
  if (row.element == Element::kF16) return __half22float2(formats::BitCast<__half2_raw>(pair));
  return {formats::BitCast<float>(pair << 16), formats::BitCast<float>(pair & 0xffff0000)};
}
DT_KERNEL uint32_t NarrowToHalves(const Row& row, float2 pair) {
  return row.element == Element::kF16
             ? formats::BitCast<uint32_t, __half2_raw>(__float22half2_rn(pair))
             : formats::BitCast<uint32_t, __nv_bfloat162_raw>(__float22bfloat162_rn(pair));
}

class Lanes {
 public:
  DT_KERNEL explicit Lanes(int64_t end) : at_(int64_t{Thread()} * kWidth), end_(end) {}

  DT_KERNEL explicit operator bool() const { return at_ < end_; }
  DT_KERNEL void operator++() { at_ += int64_t{kWidth} * GroupThreads(); }

  DT_KERNEL Reals Load(const Stream& row) const {
    if (kWidth == 1) return row.Real(at_);
    if (row.step == 0) return row.repeated;
    if (kHasBytes && row.step == 1) {
      return Pairs<uint16_t>(row, at_).Widened([&](uint16_t pair) {
        return row.element == Element::kBool
                   ? float2{static_cast<float>(pair & 0xff), static_cast<float>(pair >> 8)}
                   : __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, Float8Kind(row)));
      });
    }
    if (row.element == Element::kF32)
      return Pairs<float2>(row, at_).Widened([](float2 pair) { return pair; });
    return Pairs<uint32_t>(row, at_).Widened([&](uint32_t pair) { return WidenHalves(row, pair); });
  }

  DT_KERNEL void Store(const Stream& row, const Reals& values) const {
    if (kWidth == 1) return row.SetReal(at_, formats::AsComputed(values.lanes[0]));
    if (kHasBytes && row.step == 1) {
      return Pairs<uint16_t>::Store(row, at_, values, [&](float2 pair) -> uint16_t {
        if (row.element == Element::kBool) return (pair.x != 0 ? 1 : 0) | (pair.y != 0 ? 0x100 : 0);
        // Unlike the GPU's conversion, a cast overflows to infinity where there is one.
        const uint16_t bits = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, Float8Kind(row));
        if (row.element == Element::kE4M3) return bits;
        return bits + (fabsf(pair.x) >= 61440 ? 1 : 0) + (fabsf(pair.y) >= 61440 ? 0x100 : 0);
      });
    }
    if (row.element == Element::kF32)
      return Pairs<float2>::Store(row, at_, values, [](float2 pair) { return pair; });
    Pairs<uint32_t>::Store(row, at_, values,
                           [&](float2 pair) { return NarrowToHalves(row, pair); });
  }

  // What a row of f32, bf16 or f16 would hold.
  DT_KERNEL Reals Rounded(const Stream& row, const Reals& values) const {
    if (row.element == Element::kF32) return values;
    return EachLane<Reals>(
        [&](int i) { return WidenHalves(row, NarrowToHalves(row, {values.lanes[i], 0})).x; });
  }

  // A NaN becomes 0x7f, whatever its sign was.
  DT_KERNEL void StoreSaturated(const Stream& row, const Reals& values) const {
    if (kWidth == 1) {
      row.At<uint8_t>(at_) =
          __nv_cvt_float_to_fp8(values.lanes[0], __NV_SATFINITE, Float8Kind(row));
      return;
    }
    Pairs<uint16_t>::Store(row, at_, values, [&](float2 pair) {
      return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, Float8Kind(row));
    });
  }

  // `values`, with `fill` in the lanes that are past the end.
  DT_KERNEL Reals Or(const Reals& values, float fill) const {
    if (at_ + kWidth <= end_) return values;
    return EachLane<Reals>([&](int i) { return at_ + i < end_ ? values.lanes[i] : fill; });
  }
  DT_KERNEL Mask Is(int64_t index) const {
    return EachLane<Mask>([&](int i) { return index - at_ == i; });
  }
  DT_KERNEL Mask IsWithin(int64_t begin, int64_t end) const {
    return EachLane<Mask>([&](int i) { return begin <= at_ + i && at_ + i < end; });
  }

 private:
  static constexpr bool kHasBytes = kWidth == sizeof(uint4);

  static DT_KERNEL __nv_fp8_interpretation_t Float8Kind(const Row& row) {
    return row.element == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  }

  int64_t at_;
  const int64_t end_;
};

template <typename Step>
DT_KERNEL void ForEachLanes(const Stream& row, int64_t length, Step step) {
  for (Lanes at(length); at; ++at) step(at, row);
}

template <typename Step>
DT_KERNEL void ForEachLanes(const Stream& row, const Float8Stream& payload, const Stream& scale,
                            int64_t length, Step step) {
  for (Lanes at(length); at; ++at) step(at, row, payload, scale);
}

#include "dtensor/tensor/internal/math/bodies-inl.h"

// Map and MapGradient for one function.
template <Function kFunction>
DT_KERNEL void MapWith(const Task& task) {
  const Stream out = task.row(0), a = task.row(1), b = task.row(2), c = task.row(3);
  for (Lanes at(task.length()); at; ++at)
    at.Store(out, Value(kFunction, at.Load(a), at.Load(b), at.Load(c)));
}

template <Function kFunction>
DT_KERNEL void MapGradientWith(const Task& task) {
  const Stream out = task.row(0), a = task.row(1), b = task.row(2), c = task.row(3),
               g = task.row(4);
  const int64_t by = task.launch().integer;
  for (Lanes at(task.length()); at; ++at)
    at.Store(out, Gradient(kFunction, by, at.Load(g), at.Load(a), at.Load(b), at.Load(c)));
}

template <Kernel kKernel, int kFunction>
constexpr Body BodyOf() {
  if constexpr (kFunction == cuda::kAnyFunction) {
    return kBodies[static_cast<int>(kKernel)];
  } else if constexpr (kKernel == Kernel::kMap) {
    return MapWith<static_cast<Function>(kFunction)>;
  } else {
    return MapGradientWith<static_cast<Function>(kFunction)>;
  }
}
