#include "dtensor/models/internal/casting.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/scales.h"
#include "dtensor/models/internal/views.h"
#include "dtensor/tensor/internal/cpu/convert.h"
#include "dtensor/tensor/scalar.h"

namespace dtensor::models {
namespace {

// Whether a cast only rounds it.
bool FitsDType(const Scalar& value, DType to) {
  const double real = value.ToDouble();
  // Halfway to where the next number would be. e4m3 has no infinity to overflow to.
  if (to == DType::kE4M3) return !(std::abs(real) > 464);
  if (to == DType::kBool) return true;
  int64_t stored = 0;
  value.Store(to, &stored);
  const Scalar result = Scalar::Load(to, &stored);
  if (IsFloating(to)) return !std::isinf(result.ToDouble()) || std::isinf(real);
  return result.ToInteger() == value.ToInteger() &&
         (value.is_integer() || (real >= -0x1p63 && real < 0x1p63));
}

// Finds values that don't fit. Floats order as their bits do, so most are ruled out by those.
class RangeCheck {
 public:
  RangeCheck(DType from, DType to) : from_(from), to_(to) {
    if (!IsFloating(from) || !IsFloating(to)) return;
    for (uint64_t high = uint64_t{1} << (8 * SizeOf(from) - 1); least_suspect_ < high;) {
      const uint64_t middle = least_suspect_ + (high - least_suspect_) / 2;
      const Scalar value = Scalar::Load(from, &middle);
      if (std::isfinite(value.ToDouble()) && FitsDType(value, to)) {
        least_suspect_ = middle + 1;
      } else {
        high = middle;
      }
    }
  }

  // The position of the first, or `count`.
  int64_t FindMisfit(const std::byte* data, int64_t count) const {
    for (int64_t begin = 0; begin < count; begin += kBlock) {
      if (count - begin >= kBlock && !HasSuspect(data + begin * SizeOf(from_))) continue;
      for (int64_t i = begin; i < std::min(begin + kBlock, count); ++i) {
        if (!FitsDType(Scalar::Load(from_, data + i * SizeOf(from_)), to_)) return i;
      }
    }
    return count;
  }

 private:
  // A fixed count lets the compiler vectorise the loop.
  static constexpr int64_t kBlock = 256;

  template <typename Bits>
  bool HasSuspectAs(const std::byte* block) const {
    constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
    const auto* bits = reinterpret_cast<const Bits*>(block);
    // The sum carries into the sign's place from the least suspect on.
    const auto step = static_cast<Bits>(kMagnitude + uint64_t{1} - least_suspect_);
    Bits sums = 0;
    for (int64_t i = 0; i < kBlock; ++i) sums |= static_cast<Bits>((bits[i] & kMagnitude) + step);
    return sums > kMagnitude;
  }

  bool HasSuspect(const std::byte* block) const {
    switch (SizeOf(from_)) {
      case 1:
        return HasSuspectAs<uint8_t>(block);
      case 2:
        return HasSuspectAs<uint16_t>(block);
      case 4:
        return HasSuspectAs<uint32_t>(block);
      default:
        return HasSuspectAs<uint64_t>(block);
    }
  }

  const DType from_;
  const DType to_;
  uint64_t least_suspect_ = 0;
};

absl::Status DoesNotFit(const std::string& name, const std::string& value, const Dims& index,
                        DType to) {
  return Invalid("cast: tensor ", Quoted(name), " holds ", value, " at [",
                 absl::StrJoin(index, ", "), "], which doesn't fit ", ToString(to),
                 "; use a wider dtype, or leave it out of the step");
}

class Converted final : public DerivedValues {
 public:
  Converted(const Item& item, DType to)
      : name_(item.name), source_(item.values), from_(item.type->dtype), to_(to) {
    AddSource(source_, SizeOf(from_) + SizeOf(to_));
    SetMap(BoxMap::Cast(to), {source_});
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const int64_t count = box.volume();
    const Workspace::Buffer stored(reading.workspace, count * SizeOf(from_));
    DT_RETURN_IF_ERROR(
        source_->Read(box, View::Packed(stored.data(), box, SizeOf(from_)), reading));
    if (const int64_t at = FindMisfit(from_, to_, stored.data(), count); at < count) {
      return DoesNotFit(name_, Scalar::Load(from_, stored.data() + at * SizeOf(from_)).ToString(),
                        box.IndexAt(at), to_);
    }
    const bool is_packed = IsContiguous(box.sizes, to.strides.data());
    const Workspace::Buffer cast(reading.workspace, is_packed ? 0 : count * SizeOf(to_));
    cpu::Convert(count, to_, is_packed ? to.data : cast.data(), from_, stored.data());
    if (!is_packed) to.CopyFrom(View::Packed(cast.data(), box, SizeOf(to_)), box.sizes);
    return absl::OkStatus();
  }

 private:
  const std::string name_;
  const SharedValues source_;
  const DType from_;
  const DType to_;
};

// A weight times its scales, in f32.
class Scaled final : public DerivedValues {
 public:
  Scaled(const Item& weight, const Item& scales, Blocks blocks)
      : weight_(weight), scales_(scales), blocks_(std::move(blocks)) {
    AddSource(weight.values, sizeof(float) + weight.type->size());
    AddSource(scales.values, 0);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const int64_t count = box.volume();
    const Workspace::Buffer stored(reading.workspace, count * weight_.type->size());
    DT_RETURN_IF_ERROR(
        weight_.values->Read(box, View::Packed(stored.data(), box, weight_.type->size()), reading));
    const Workspace::Buffer wide(reading.workspace, count * int64_t{sizeof(float)});
    cpu::Convert(count, DType::kF32, wide.data(), weight_.type->dtype, stored.data());
    DT_RETURN_IF_ERROR(Multiply(box, reinterpret_cast<float*>(wide.data()), reading));
    to.CopyFrom(View::Packed(wide.data(), box, sizeof(float)), box.sizes);
    return absl::OkStatus();
  }

 private:
  // `needed` has the weight's dims, of which the scales may lack the last.
  absl::StatusOr<std::vector<float>> ReadScales(Box needed, Reading reading) const {
    const int64_t count = needed.volume();
    const int64_t size = scales_.type->size();
    needed.offsets.resize(scales_.shape.size());
    needed.sizes.resize(scales_.shape.size());
    std::vector<std::byte> stored(count * size);
    // Neighbouring slabs read the same scales.
    reading.counts = false;
    DT_RETURN_IF_ERROR(
        scales_.values->Read(needed, View::Packed(stored.data(), needed, size), reading));
    std::vector<float> values(count);
    if (scales_.type->is_native()) {
      cpu::Convert(count, DType::kF32, reinterpret_cast<std::byte*>(values.data()),
                   scales_.type->dtype, stored.data());
      return values;
    }
    // e8m0 is a bare exponent.
    std::ranges::transform(stored, values.begin(), [](std::byte bits) {
      return bits == std::byte{255} ? NAN : std::ldexp(1.0f, static_cast<int>(bits) - 127);
    });
    return values;
  }

  absl::Status Multiply(const Box& box, float* values, const Reading& reading) const {
    const Box needed = BlocksOf(box, blocks_);
    DT_ASSIGN_OR_RETURN(const std::vector<float> scales, ReadScales(needed, reading));
    absl::Status status;
    ForEachRunInBlock(box, blocks_, [&](Range run, int64_t block) {
      const float factor = scales[block];
      // No weight of a byte reaches 2^16, so a smaller factor can't overflow.
      for (int64_t at = run.begin; std::abs(factor) > 0x1p111f && at < run.end; ++at) {
        if (std::isinf(values[at] * factor) && std::isfinite(values[at]) && std::isfinite(factor)) {
          status.Update(DoesNotFit(weight_.name, absl::StrCat(values[at], " * ", factor),
                                   box.IndexAt(at), DType::kF32));
        }
      }
      for (int64_t at = run.begin; at < run.end; ++at) values[at] *= factor;
    });
    return status;
  }

  const Item weight_;
  const Item scales_;
  const Blocks blocks_;
};

}  // namespace

int64_t FindMisfit(DType from, DType to, const std::byte* data, int64_t count) {
  if (IsFloating(from) && to <= DType::kF32 && to < from) return count;
  static const auto& checks = *[] {
    auto* all = new std::vector<RangeCheck>;
    for (const DType first : kAllDTypes) {
      for (const DType second : kAllDTypes) all->emplace_back(first, second);
    }
    return all;
  }();
  return checks[static_cast<int>(from) * std::size(kAllDTypes) + static_cast<int>(to)].FindMisfit(
      data, count);
}

absl::StatusOr<Item> Cast(Item item, DType to) {
  DT_RETURN_IF_ERROR(item.problem);
  if (!item.type->is_native()) return Invalid("dtensor can't convert ", item.type->name);
  if (item.type->dtype == to) return item;
  DT_RETURN_IF_ERROR(CheckShape(item.shape, to));
  item.values = std::make_shared<Converted>(item, to);
  item.type = &StoredType::Of(to);
  return item;
}

absl::StatusOr<Item> Dequantise(Item weight, const Item& scales, DType to,
                                const ModelConfig* config) {
  DT_RETURN_IF_ERROR(weight.problem);
  DT_RETURN_IF_ERROR(scales.problem);
  DT_RETURN_IF_ERROR(CheckShape(weight.shape, DType::kF32));
  const std::optional<Blocks> blocks = FindBlocks(weight.shape, scales, config);
  if (!blocks || !(IsFloating(scales.type->dtype) || scales.type->name == "e8m0")) {
    return Invalid("dtensor can't apply the scales ", Quoted(scales.name), " of ",
                   scales.Describe(), " to its ", weight.Describe());
  }
  weight.values = std::make_shared<Scaled>(weight, scales, *blocks);
  weight.type = &StoredType::Of(DType::kF32);
  return Cast(std::move(weight), to);
}

}  // namespace dtensor::models
