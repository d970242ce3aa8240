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
  DT_KERNEL explicit Float8Stream(const Row& row)
      : Row(row),
        is_e4m3(element == Element::kE4M3),
        dropped_bits(is_e4m3 ? 20 : 21),
        least_normal(is_e4m3 ? 0x1p-6f : 0x1p-14f),
        largest(is_e4m3 ? 448 : 57344) {}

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

  // A subnormal is read with the least exponent, less the leading one that this gives it. No f32
  // subnormal arises, which would be slow.
  DT_KERNEL Reals Decode(Bytes bytes) const {
    const Bits stored = hn::PromoteTo(kBitsTag, bytes), code = stored & Repeated(0x7f);
    const Bits shifted = (code << Repeated(dropped_bits)) + BitsOf(least_normal);
    const Reals subnormal = Reals(hn::BitCast(kTag, shifted)) - least_normal;
    const Reals normal = hn::BitCast(kTag, shifted - Repeated(1 << 23));
    Reals value = Select(subnormal < least_normal, subnormal, normal);
    value = Select(value > largest, Select(value == 65536.0f, INFINITY, NAN), value);
    return hn::Or(value.lanes, hn::BitCast(kTag, hn::ShiftLeft<24>(stored ^ code)));
  }

  bool is_e4m3;
  uint32_t dropped_bits;
  float least_normal;
  float largest;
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
