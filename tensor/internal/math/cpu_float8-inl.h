// Float8 in Highway vectors, for cpu_lanes-inl.h.

constexpr hn::RebindToUnsigned<Tag> kBitsTag;
using Bits = hn::Vec<decltype(kBitsTag)>;
using Bytes = hn::Vec<decltype(kByteTag)>;

DT_KERNEL Bits BitsOf(Reals x) { return hn::BitCast(kBitsTag, x.lanes); }
DT_KERNEL Bits Repeated(uint32_t bits) { return hn::Set(kBitsTag, bits); }

// Without their signs, floats are ordered as integers, with NaN above infinity.
DT_KERNEL Reals LargerMagnitude(Reals total, Reals x) {
  return hn::BitCast(kTag, hn::Max(BitsOf(total), BitsOf(Abs(x))));
}

struct Float8Stream : Row {
  DT_KERNEL explicit Float8Stream(const Row& row) : Row(row) {}

  // Adding a power of two whose last bit is worth one float8 step leaves the number of steps,
  // rounded to even, in the low bits.
  DT_KERNEL Bytes Encode(Reals x) const {
    const Bits magnitude = hn::Min(BitsOf(Abs(x)), BitsOf(largest));
    const Bits exponent = hn::Max(magnitude & Repeated(0x7f800000), BitsOf(least_normal));
    const Bits shifter = exponent + Repeated(dropped_bits << 23);
    const Bits steps = BitsOf(hn::BitCast(kTag, magnitude) + hn::BitCast(kTag, shifter)) - shifter;
    const Bits number = steps + ((exponent - BitsOf(least_normal)) >> Repeated(dropped_bits));
    const Bits code = hn::IfThenElse(hn::RebindMask(kBitsTag, IsNan(x)), Repeated(0x7f), number);
    return hn::TruncateTo(kByteTag, hn::OrAnd(code, hn::ShiftRight<24>(BitsOf(x)), Repeated(0x80)));
  }

  // Through f16, of which e5m2 is the upper byte. e4m3 has one bit less of exponent, and so is 256
  // times what it reads as. Only its NaN carries into that bit.
  DT_KERNEL Reals Decode(Bytes bytes) const {
    constexpr hn::Rebind<int16_t, Tag> kHalves;
    const auto stored = hn::PromoteTo(kHalves, hn::BitCast(hn::Rebind<int8_t, Tag>(), bytes));
    auto half = hn::And(hn::ShiftLeftSame(stored, dropped_bits - 13), hn::Set(kHalves, kept_bits));
    half = hn::OrAnd(half, half + hn::Set(kHalves, 0x80), hn::Set(kHalves, nan_bit));
    Reals value = hn::PromoteTo(kTag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), half));
    // Where no instruction widens f16, Highway takes its highest exponent for a finite one.
    if constexpr (HWY_TARGET != HWY_AVX2 && HWY_TARGET != HWY_AVX3)
      value = Select(Abs(value) < 65536.0f, value, hn::Or(value.lanes, hn::Inf(kTag)));
    return value * (least_normal * 0x1p14f);
  }

  bool is_e4m3 = element == Element::kE4M3;
  int dropped_bits = is_e4m3 ? 20 : 21;
  float least_normal = is_e4m3 ? 0x1p-6f : 0x1p-14f;
  float largest = is_e4m3 ? 448 : 57344;
  int16_t nan_bit = is_e4m3 ? 0x4000 : 0;
  int16_t kept_bits = static_cast<int16_t>(~nan_bit);
};

HWY_NOINLINE Bytes LoadSomeBytes(Row row, int64_t at, int64_t count) {
  if (row.step == 1) return hn::LoadN(kByteTag, &row.At<uint8_t>(at), count);
  uint8_t bytes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) bytes[i] = row.At<uint8_t>(at + i);
  return hn::LoadU(kByteTag, bytes);
}

HWY_NOINLINE void StoreSomeBytes(Row row, int64_t at, int64_t count, Bytes lanes) {
  if (row.step == 1) return hn::StoreN(lanes, kByteTag, &row.At<uint8_t>(at), count);
  uint8_t bytes[kLanes];
  hn::StoreU(lanes, kByteTag, bytes);
  for (int64_t i = 0; i < count; ++i) row.At<uint8_t>(at + i) = bytes[i];
}
