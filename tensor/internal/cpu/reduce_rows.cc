// ReduceRows, for each instruction set.

#include <algorithm>
#include <cmath>

#include "dtensor/tensor/internal/cpu/prefetch.h"
#include "dtensor/tensor/internal/cpu/row_kernels.h"
#include "dtensor/tensor/internal/cpu/row_targets.h"
#include "dtensor/tensor/internal/narrow_float.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "dtensor/tensor/internal/cpu/reduce_rows.cc"
#include <hwy/foreach_target.h>  // Includes this file once per target.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dtensor::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A format says how stored elements become the lanes that are accumulated, and back.
template <typename T>
struct Native {
  using Stored = T;
  using Wide = T;
  template <typename V>
  static HWY_INLINE V Widen(V stored) {
    return stored;
  }
  template <typename V>
  static HWY_INLINE V Narrow(V wide) {
    return wide;
  }
};

struct Widened16 {
  using Stored = uint16_t;
  using Wide = float;
  using Floats = hn::ScalableTag<float>;
  using Words = hn::RebindToUnsigned<Floats>;
  using Halves = hn::Rebind<uint16_t, Floats>;
};

struct WidenedBF16 : Widened16 {
  static HWY_INLINE hn::Vec<Floats> Widen(hn::Vec<Halves> stored) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), stored)));
  }
  // In integers, because the CPU's own conversion flushes subnormals to zero.
  static HWY_INLINE hn::Vec<Halves> Narrow(hn::Vec<Floats> wide) {
    const Words words;
    const auto bits = hn::BitCast(words, wide);
    const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Add(is_odd, hn::Set(words, 0x7fff))));
    const auto is_nan = hn::RebindMask(words, hn::IsNaN(wide));
    return hn::TruncateTo(Halves(),
                          hn::IfThenElse(is_nan, hn::Set(words, BFloat16::kNan), rounded));
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
struct WidenedF16 : Widened16 {
  using Float16s = hn::Rebind<hwy::float16_t, Floats>;
  static HWY_INLINE hn::Vec<Floats> Widen(hn::Vec<Halves> stored) {
    return hn::PromoteTo(Floats(), hn::BitCast(Float16s(), stored));
  }
  static HWY_INLINE hn::Vec<Halves> Narrow(hn::Vec<Floats> wide) {
    return hn::BitCast(Halves(), hn::DemoteTo(Float16s(), wide));
  }
};
#endif

template <Reduction kReduction, typename V>
HWY_INLINE V Combine(V a, V b) {
  if constexpr (kReduction == Reduction::kSum) {
    return hn::Add(a, b);
  } else if constexpr (kReduction == Reduction::kProd) {
    return hn::Mul(a, b);
  } else if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    // A comparison with NaN is false, so a NaN in `a` stays; one in `b` is taken explicitly.
    const auto better = kReduction == Reduction::kMax ? hn::Gt(b, a) : hn::Lt(b, a);
    return hn::IfThenElse(hn::Or(better, hn::IsNaN(b)), b, a);
  } else {
    return kReduction == Reduction::kMax ? hn::Max(a, b) : hn::Min(a, b);
  }
}

template <typename Format, Reduction kReduction>
void ReduceVectors(const Rows& shared, int64_t divisor) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  const Rows rows = shared;  // A copy, which the stores below provably don't change.
  const hn::ScalableTag<Wide> wide;
  const hn::Rebind<Stored, decltype(wide)> stored;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  constexpr int64_t kSize = sizeof(Stored);
  const bool stream =
      rows.stream && rows.length * kSize >= kShortestStreamedRow && lanes * kSize >= 16;

  const auto finish = [&](auto total) HWY_ATTR {
    if constexpr (kReduction == Reduction::kSum && hwy::IsFloat<Wide>()) {
      if (divisor != 1) total = hn::Div(total, hn::Set(wide, static_cast<Wide>(divisor)));
    }
    return Format::Narrow(total);
  };
  // Short rows of two sources skip the set-up below.
  if (rows.length * kSize < kShortestStreamedRow && rows.source_count == 2) {
    const std::byte *first = rows.sources[0], *second = rows.sources[1];
    const int64_t first_stride = rows.source_strides[0], second_stride = rows.source_strides[1];
    const int64_t ahead = IsWorthPrefetching(rows) ? kPrefetchDistance : 0;
    const int64_t rest = rows.length % lanes, whole = rows.length - rest;
    // A masked store is slow on some processors. A whole one may run on into the rows that follow.
    const bool may_run_on = rows.destination_stride == rows.length * kSize &&
                            first != rows.destination && second != rows.destination;
    const int64_t unmasked_rows = may_run_on ? rows.count - lanes : 0;
    for (int64_t row = 0; row < rows.count; ++row) {
      const auto* a = reinterpret_cast<const Stored*>(first + row * first_stride);
      const auto* b = reinterpret_cast<const Stored*>(second + row * second_stride);
      auto* to = reinterpret_cast<Stored*>(rows.destination + row * rows.destination_stride);
      const auto total = [&](auto load) HWY_ATTR {
        return finish(Combine<kReduction>(Format::Widen(load(a)), Format::Widen(load(b))));
      };
      PrefetchAhead(a, ahead);
      PrefetchAhead(b, ahead);
      for (int64_t at = 0; at < whole; at += lanes) {
        const auto load = [&](const Stored* from) HWY_ATTR { return hn::LoadU(stored, from + at); };
        hn::StoreU(total(load), stored, to + at);
      }
      if (rest == 0) continue;
      const auto load = [&](const Stored* from)
                            HWY_ATTR { return hn::LoadN(stored, from + whole, rest); };
      row < unmasked_rows ? hn::StoreU(total(load), stored, to + whole)
                          : hn::StoreN(total(load), stored, to + whole, rest);
    }
    return;
  }
  const Lookahead first_ahead(rows, 0), second_ahead(rows, 1);
  for (int64_t row = 0; row < rows.count; ++row) {
    auto* to = reinterpret_cast<Stored*>(rows.destination + row * rows.destination_stride);
    const auto source = [&](int index) HWY_ATTR {
      return reinterpret_cast<const Stored*>(rows.sources[index] +
                                             row * rows.source_strides[index]);
    };
    const auto reduce_ragged = [&](int64_t at, int64_t end) HWY_ATTR {
      for (; at < end; at += lanes) {
        const size_t count = std::min(lanes, end - at);
        auto total = Format::Widen(hn::LoadN(stored, source(0) + at, count));
        for (int index = 1; index < rows.source_count; ++index) {
          total = Combine<kReduction>(total,
                                      Format::Widen(hn::LoadN(stored, source(index) + at, count)));
        }
        hn::StoreN(finish(total), stored, to + at, count);
      }
    };

    int64_t at = stream ? BytesToLineEnd(to) / kSize : 0;
    reduce_ragged(0, at);
    const Stored* first = source(0);
    const Stored* second = source(1);
    for (int stretch = 0; stretch < Lookahead::kStretches; ++stretch) {
      const int64_t last = first_ahead.end(stretch) / kSize - lanes;
      const int64_t first_distance = first_ahead.distance(stretch);
      const int64_t second_distance = second_ahead.distance(stretch);
      const auto first_two = [&]() HWY_ATTR {
        PrefetchAhead(first + at, first_distance);
        PrefetchAhead(second + at, second_distance);
        return Combine<kReduction>(Format::Widen(hn::LoadU(stored, first + at)),
                                   Format::Widen(hn::LoadU(stored, second + at)));
      };
      // In cache, the branches below would be a fifth of the time.
      if (rows.source_count == 2 && divisor == 1 && !stream) {
        for (; at <= last; at += lanes) hn::StoreU(Format::Narrow(first_two()), stored, to + at);
      }
      for (; at <= last; at += lanes) {
        auto total = first_two();
        for (int index = 2; index < rows.source_count; ++index) {
          total = Combine<kReduction>(total, Format::Widen(hn::LoadU(stored, source(index) + at)));
        }
        if (stream) {
          hn::Stream(finish(total), stored, to + at);
        } else {
          hn::StoreU(finish(total), stored, to + at);
        }
      }
    }
    reduce_ragged(at, rows.length);
  }
}

// For floats that the CPU can't convert. It rounds exactly as the vector code does.
template <typename Float>
void ReduceElements(const Rows& rows, Reduction reduction, int64_t divisor) {
  using Bits = typename Float::Bits;
  for (int64_t row = 0; row < rows.count; ++row) {
    auto* to = reinterpret_cast<Bits*>(rows.destination + row * rows.destination_stride);
    for (int64_t at = 0; at < rows.length; ++at) {
      const auto load = [&](int index) {
        const std::byte* from = rows.sources[index] + row * rows.source_strides[index];
        return static_cast<float>(Float::Decode(reinterpret_cast<const Bits*>(from)[at]));
      };
      float total = load(0);
      for (int index = 1; index < rows.source_count; ++index) {
        const float next = load(index);
        if (reduction == Reduction::kSum) {
          total += next;
        } else if (reduction == Reduction::kProd) {
          total *= next;
        } else if (std::isnan(next) ||
                   (reduction == Reduction::kMax ? next > total : next < total)) {
          total = next;
        }
      }
      to[at] = Float::Encode(total / static_cast<float>(divisor));
    }
  }
}

// Integers are added and multiplied in the unsigned `Wrapping`, where overflow is defined.
template <typename Format, typename Wrapping = Format>
void ReduceAs(const Rows& rows, Reduction reduction, int64_t divisor) {
  switch (reduction) {
    case Reduction::kMax:
      return ReduceVectors<Format, Reduction::kMax>(rows, divisor);
    case Reduction::kMin:
      return ReduceVectors<Format, Reduction::kMin>(rows, divisor);
    case Reduction::kProd:
      return ReduceVectors<Wrapping, Reduction::kProd>(rows, divisor);
    default:
      return ReduceVectors<Wrapping, Reduction::kSum>(rows, divisor);
  }
}

void ReduceRowsImpl(const Rows& rows, Reduction reduction, int64_t divisor) {
  switch (rows.dtype) {
    case DType::kF64:
      return ReduceAs<Native<double>>(rows, reduction, divisor);
    case DType::kF32:
      return ReduceAs<Native<float>>(rows, reduction, divisor);
    case DType::kBF16:
      return ReduceAs<WidenedBF16>(rows, reduction, divisor);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    case DType::kF16:
      return ReduceAs<WidenedF16>(rows, reduction, divisor);
#else
    case DType::kF16:
      return ReduceElements<Float16>(rows, reduction, divisor);
#endif
    case DType::kE4M3:
      return ReduceElements<Float8E4M3>(rows, reduction, divisor);
    case DType::kE5M2:
      return ReduceElements<Float8E5M2>(rows, reduction, divisor);
    case DType::kI64:
      return ReduceAs<Native<int64_t>, Native<uint64_t>>(rows, reduction, divisor);
    case DType::kI32:
      return ReduceAs<Native<int32_t>, Native<uint32_t>>(rows, reduction, divisor);
    case DType::kI16:
      return ReduceAs<Native<int16_t>, Native<uint16_t>>(rows, reduction, divisor);
    case DType::kI8:
      return ReduceAs<Native<int8_t>, Native<uint8_t>>(rows, reduction, divisor);
    case DType::kU8:
      return ReduceAs<Native<uint8_t>>(rows, reduction, divisor);
    case DType::kBool: {
      const bool any = reduction == Reduction::kSum || reduction == Reduction::kMax;
      return ReduceAs<Native<uint8_t>>(rows, any ? Reduction::kMax : Reduction::kMin, divisor);
    }
  }
}

}  // namespace
}  // namespace dtensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dtensor::cpu {

HWY_EXPORT(ReduceRowsImpl);

void ReduceRows(const Rows& rows, Reduction reduction, int64_t divisor) {
  const bool average = reduction == Reduction::kAvg;
  HWY_DYNAMIC_DISPATCH(ReduceRowsImpl)(rows, average ? Reduction::kSum : reduction,
                                       average ? divisor : 1);
}

}  // namespace dtensor::cpu
#endif
