// What bodies-inl.h needs, on a CPU: one thread takes a row, a Highway vector at a time. A lane's
// result never depends on its place or its neighbours, so no layout changes an element's bits.

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
using Mask = hn::Mask<Tag>;
constexpr Tag kTag;
constexpr hn::Rebind<hwy::bfloat16_t, Tag> kBFloatTag;
constexpr hn::Rebind<uint8_t, Tag> kByteTag;
constexpr hn::RebindToSigned<Tag> kIntegerTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);

struct Reals {
  DT_KERNEL Reals(float value) : lanes(hn::Set(kTag, value)) {}
  DT_KERNEL Reals(Vector vector) : lanes(vector) {}

  Vector lanes;
};

DT_KERNEL Reals operator+(Reals a, Reals b) { return a.lanes + b.lanes; }
DT_KERNEL Reals operator-(Reals a, Reals b) { return a.lanes - b.lanes; }
DT_KERNEL Reals operator*(Reals a, Reals b) { return a.lanes * b.lanes; }
DT_KERNEL Reals operator/(Reals a, Reals b) { return a.lanes / b.lanes; }
DT_KERNEL Reals operator-(Reals a) { return hn::Neg(a.lanes); }
DT_KERNEL Mask operator<(Reals a, Reals b) { return hn::Lt(a.lanes, b.lanes); }
DT_KERNEL Mask operator>(Reals a, Reals b) { return hn::Gt(a.lanes, b.lanes); }
DT_KERNEL Mask operator<=(Reals a, Reals b) { return hn::Le(a.lanes, b.lanes); }
DT_KERNEL Mask operator==(Reals a, Reals b) { return hn::Eq(a.lanes, b.lanes); }
DT_KERNEL Mask IsNan(Reals a) { return hn::IsNaN(a.lanes); }
DT_KERNEL Reals Select(Mask mask, Reals a, Reals b) {
  return hn::IfThenElse(mask, a.lanes, b.lanes);
}
DT_KERNEL Reals Abs(Reals a) { return hn::Abs(a.lanes); }
DT_KERNEL Reals Sqrt(Reals a) { return hn::Sqrt(a.lanes); }
DT_KERNEL Reals Exp(Reals a) {
  return Select(IsNan(a), a, hn::Exp(kTag, hn::Min(a.lanes, hn::Set(kTag, 89.0f))));
}

// Highway's functions hold from `lowest` to `highest`, and the C library's take the other lanes.
HWY_NOINLINE Reals Mended(Reals fast, Reals x, float lowest, float highest, float (*exact)(float)) {
  if (hn::AllTrue(kTag, hn::And(lowest <= x, x <= highest))) return fast;
  float results[kLanes], arguments[kLanes];
  hn::StoreU(fast.lanes, kTag, results);
  hn::StoreU(x.lanes, kTag, arguments);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (!(lowest <= arguments[i] && arguments[i] <= highest)) results[i] = exact(arguments[i]);
  }
  return hn::LoadU(kTag, results);
}

HWY_NOINLINE Reals Log(Reals a) {
  return Mended(hn::Log(kTag, a.lanes), a, FLT_MIN, FLT_MAX, logf);
}
HWY_NOINLINE Reals Sin(Reals a) { return Mended(hn::Sin(kTag, a.lanes), a, -39000, 39000, sinf); }
HWY_NOINLINE Reals Cos(Reals a) { return Mended(hn::Cos(kTag, a.lanes), a, -39000, 39000, cosf); }
HWY_NOINLINE Reals Tanh(Reals a) {
  return Mended(hn::Tanh(kTag, a.lanes), a, -FLT_MAX, FLT_MAX, tanhf);
}

HWY_NOINLINE Reals Pow(Reals a, Reals b) {
  float bases[kLanes], exponents[kLanes];
  hn::StoreU(a.lanes, kTag, bases);
  hn::StoreU(b.lanes, kTag, exponents);
  for (int64_t i = 0; i < kLanes; ++i) {
    const float base = bases[i];
    bases[i] = exponents[i] == 2   ? base * base
               : exponents[i] == 1 ? base
                                   : powf(base, exponents[i]);
  }
  return hn::LoadU(kTag, bases);
}

DT_KERNEL int GroupThreads() { return 1; }
DT_KERNEL int Thread() { return 0; }
DT_KERNEL float GroupSum(Reals a) { return hn::ReduceSum(kTag, a.lanes); }
DT_KERNEL float GroupMax(Reals a) {
  return hn::AllFalse(kTag, IsNan(a)) ? hn::ReduceMax(kTag, a.lanes) : NAN;
}
template <typename Combine>
DT_KERNEL int64_t GroupFold(int64_t value, Combine /*combine*/) {
  return value;
}

HWY_NOINLINE float FirstOf(const Row& row) { return row.Real(); }

struct Stream : Row {
  enum Access : uint8_t { kFloats, kBFloats, kRepeated, kOther };

  DT_KERNEL Stream(const Row& row) : Row(row) {
    if (element == Element::kF32 && step == 4) {
      access = kFloats;
    } else if (element == Element::kBF16 && step == 2) {
      access = kBFloats;
    } else if (step == 0) {
      access = kRepeated;
      repeated = FirstOf(row);
    }
  }

  Access access = kOther;
  float repeated = 0;
};

// The end of a row, and every other dtype and stride.
HWY_NOINLINE Vector LoadSome(Row row, int64_t at, int64_t count) {
  if (row.element == Element::kF32 && row.step == 4)
    return hn::LoadN(kTag, &row.At<float>(at), count);
  if (row.element == Element::kBF16 && row.step == 2) {
    return hn::PromoteTo(kTag, hn::LoadN(kBFloatTag, &row.At<hwy::bfloat16_t>(at), count));
  }
  if (row.element == Element::kBool && row.step == 1) {
    return hn::ConvertTo(
        kTag, hn::PromoteTo(kIntegerTag, hn::LoadN(kByteTag, &row.At<uint8_t>(at), count)));
  }
  float values[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) values[i] = row.Real(at + i);
  return hn::LoadU(kTag, values);
}

HWY_NOINLINE void StoreSome(Row row, int64_t at, int64_t count, Vector lanes) {
  if (row.element == Element::kF32 && row.step == 4)
    return hn::StoreN(lanes, kTag, &row.At<float>(at), count);
  if (row.element == Element::kBF16 && row.step == 2) {
    return hn::StoreN(hn::DemoteTo(kBFloatTag, lanes), kBFloatTag, &row.At<hwy::bfloat16_t>(at),
                      count);
  }
  if (row.element == Element::kBool && row.step == 1) {
    const auto flags = hn::ConvertTo(kIntegerTag, Select(Reals(lanes) == 0.0f, 0.0f, 1.0f).lanes);
    return hn::StoreN(hn::DemoteTo(kByteTag, flags), kByteTag, &row.At<uint8_t>(at), count);
  }
  float values[kLanes];
  hn::StoreU(lanes, kTag, values);
  for (int64_t i = 0; i < count; ++i) row.SetReal(at + i, values[i]);
}

#include "dtensor/tensor/internal/math/cpu_float8-inl.h"

class Lanes {
 public:
  DT_KERNEL explicit Lanes(int64_t end, int64_t begin = 0) : at_(begin), end_(end) {}

  DT_KERNEL explicit operator bool() const { return at_ < end_; }
  DT_KERNEL void operator++() { at_ += kLanes; }

  DT_KERNEL Reals Load(const Stream& row) const {
    if (row.access == Stream::kRepeated) return row.repeated;
    if (HWY_LIKELY(is_full())) {
      PrefetchAhead(row);
      if (row.access == Stream::kFloats) return hn::LoadU(kTag, &row.At<float>(0) + at_);
      if (row.access == Stream::kBFloats) {
        return hn::PromoteTo(kTag, hn::LoadU(kBFloatTag, &row.At<hwy::bfloat16_t>(0) + at_));
      }
    }
    return LoadSome(row, at_, count());
  }

  DT_KERNEL void Store(const Stream& row, Reals values) const {
    if (HWY_LIKELY(is_full())) {
      PrefetchAhead(row);
      if (row.access == Stream::kFloats)
        return hn::StoreU(values.lanes, kTag, &row.At<float>(0) + at_);
      if (row.access == Stream::kBFloats) {
        return hn::StoreU(hn::DemoteTo(kBFloatTag, values.lanes), kBFloatTag,
                          &row.At<hwy::bfloat16_t>(0) + at_);
      }
    }
    StoreSome(row, at_, count(), values.lanes);
  }

  DT_KERNEL Reals Rounded(const Stream& row, Reals values) const {
    Store(row, values);
    return Load(row);
  }

  DT_KERNEL Reals Load(const Float8Stream& row) const {
    PrefetchAhead(row);
    const bool is_plain = is_full() && row.step == 1;
    return row.Decode(HWY_LIKELY(is_plain) ? hn::LoadU(kByteTag, &row.At<uint8_t>(0) + at_)
                                           : LoadSomeBytes(row, at_, count()));
  }

  DT_KERNEL void StoreSaturated(const Float8Stream& row, Reals values) const {
    PrefetchAhead(row);
    const Bytes bytes = row.Encode(values);
    if (HWY_LIKELY(is_full() && row.step == 1))
      return hn::StoreU(bytes, kByteTag, &row.At<uint8_t>(0) + at_);
    StoreSomeBytes(row, at_, count(), bytes);
  }

  // `values`, with `fill` in the lanes that are past the end.
  DT_KERNEL Reals Or(Reals values, float fill) const {
    return is_full() ? values : Select(hn::FirstN(kTag, count()), values, fill);
  }
  DT_KERNEL Mask Is(int64_t index) const {
    return Reals(hn::Iota(kTag, 0)) == static_cast<float>(index - at_);
  }
  DT_KERNEL Mask IsWithin(int64_t begin, int64_t end) const {
    const Reals lanes = hn::Iota(kTag, 0);
    return hn::And(static_cast<float>(begin - at_) <= lanes, lanes < static_cast<float>(end - at_));
  }

 private:
  // A long loop body keeps too few loads in flight by itself.
  DT_KERNEL void PrefetchAhead(const Row& row) const {
    __builtin_prefetch(&row.At<char>(at_ + 1024));
  }
  DT_KERNEL bool is_full() const { return at_ + kLanes <= end_; }
  DT_KERNEL int64_t count() const { return is_full() ? kLanes : end_ - at_; }

  int64_t at_;
  const int64_t end_;
};

// Calls `step(lanes, row)` along a row of `length`. The usual dtypes get loops of their own, with
// no test for the dtype or the row's end. That is for kernels that do little else.
template <typename Step>
DT_KERNEL void ForEachLanes(const Stream& row, int64_t length, Step step) {
  int64_t at = 0;
  const auto run_as = [&](Stream::Access access, int64_t bytes) DT_STEP {
    if (row.access != access) return;
    Stream known = row;
    known.access = access;
    known.step = bytes;
    for (; at + kLanes <= length; at += kLanes) step(Lanes(at + kLanes, at), known);
  };
  run_as(Stream::kFloats, 4);
  run_as(Stream::kBFloats, 2);
  for (Lanes rest(length, at); rest; ++rest) step(rest, row);
}

// The same for `step(lanes, row, payload, scale)`. The usual case has one scale for a plain row.
template <typename Step>
DT_KERNEL void ForEachLanes(const Stream& row, const Float8Stream& payload, const Stream& scale,
                            int64_t length, Step step) {
  if (payload.step != 1 || scale.access != Stream::kRepeated) {
    return ForEachLanes(row, length, [=](const Lanes& at, const Stream& known) DT_STEP {
      step(at, known, payload, scale);
    });
  }
  Float8Stream plain = payload;
  plain.step = 1;
  Stream one = scale;
  one.access = Stream::kRepeated;
  ForEachLanes(row, length,
               [=](const Lanes& at, const Stream& known) DT_STEP { step(at, known, plain, one); });
}
