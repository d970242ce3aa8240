#include "dtensor/models/internal/quantising.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <mutex>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/views.h"
#include "dtensor/tensor/internal/cpu/convert.h"
#include "dtensor/tensor/internal/cpu/float_rows.h"

namespace dtensor::models {
namespace {

float LargestOf(DType float8) { return float8 == DType::kE4M3 ? 448 : 57344; }

// A weight's scales, as far as they are known, so that its elements are read only once for them.
struct KnownScales {
  static constexpr int64_t kMost = 128 << 10;

  // Only those of the last few weights are kept.
  static void Keep(std::shared_ptr<KnownScales> scales) {
    constexpr size_t kMostWeights = 16;
    static std::mutex mutex;
    static std::deque<std::shared_ptr<KnownScales>> recent;
    const std::scoped_lock lock(mutex);
    recent.push_back(std::move(scales));
    if (recent.size() > kMostWeights) recent.pop_front();
  }

  int64_t version;
  // 0 where it is not known.
  std::vector<float> scales;
  std::mutex mutex = {};
};

View FloatsIn(float* values, const Box& box) {
  return View::Packed(reinterpret_cast<std::byte*>(values), box, sizeof(float));
}

// Reads a weight in f32, and finds its scales.
class BlockReader {
 public:
  explicit BlockReader(Quantised about)
      : about_(std::move(about)), all_(BlocksOf(Box::Whole(about_.weight.shape), about_.blocks)) {}

  const Quantised& about() const { return about_; }

  absl::Status ReadWide(const Box& box, float* values, const Reading& reading) const {
    return about_.weight.values->Read(box, FloatsIn(values, box), reading);
  }

  // `values` are the elements of exactly these blocks, or null.
  absl::StatusOr<std::vector<float>> ScalesOf(const Box& wanted, const float* values,
                                              const Reading& reading) const {
    std::vector<float> scales(wanted.volume());
    const std::shared_ptr<KnownScales> known = Known(reading.version);
    if (values != nullptr) {
      RaiseAmax(values, ElementsOf(wanted, about_.blocks, about_.weight.shape), about_.blocks,
                scales.data());
      DT_ASSIGN_OR_RETURN(scales, ScalesFor(std::move(scales), about_));
    }
    if (known == nullptr) return values != nullptr ? scales : ReadScales(wanted, reading);
    const std::scoped_lock lock(known->mutex);
    const View place = FloatsIn(known->scales.data(), all_).Part(wanted, all_);
    if (values == nullptr) {
      FloatsIn(scales.data(), wanted).CopyFrom(place, wanted.sizes);
      if (std::ranges::count(scales, 0) == 0) return scales;
      DT_ASSIGN_OR_RETURN(scales, ReadScales(wanted, reading));
    }
    place.CopyFrom(FloatsIn(scales.data(), wanted), wanted.sizes);
    return scales;
  }

 private:
  std::shared_ptr<KnownScales> Known(int64_t version) const {
    if (all_.volume() > KnownScales::kMost) return nullptr;
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<KnownScales> known = known_.lock();
    if (known != nullptr && known->version == version) return known;
    known_ = known = std::make_shared<KnownScales>(version, std::vector<float>(all_.volume()));
    KnownScales::Keep(known);
    return known;
  }

  // A slab at a time, since one block may be larger than the memory allowed.
  absl::StatusOr<std::vector<float>> ReadScales(const Box& wanted, Reading reading) const {
    constexpr int64_t kSlab = 64 << 10;
    reading.counts = false;
    std::vector<float> amax(wanted.volume()), part;
    const View all = FloatsIn(amax.data(), wanted);
    const Box elements = ElementsOf(wanted, about_.blocks, about_.weight.shape);
    const Workspace::Buffer buffer(reading.workspace, kSlab * sizeof(float));
    auto* values = reinterpret_cast<float*>(buffer.data());
    absl::Status status;
    for (int64_t at = 0; at < elements.volume() && status.ok(); at += kSlab) {
      ForEachBoxOfRange(elements, {at, std::min(at + kSlab, elements.volume())},
                        [&](const Box& box) {
                          status.Update(ReadWide(box, values, reading));
                          const Box met = BlocksOf(box, about_.blocks);
                          part.resize(met.volume());
                          const View packed = FloatsIn(part.data(), met);
                          packed.CopyFrom(all.Part(met, wanted), met.sizes);
                          RaiseAmax(values, box, about_.blocks, part.data());
                          all.Part(met, wanted).CopyFrom(packed, met.sizes);
                        });
    }
    DT_RETURN_IF_ERROR(status);
    return ScalesFor(std::move(amax), about_);
  }

  const Quantised about_;
  const Box all_;
  mutable std::mutex mutex_;
  mutable std::weak_ptr<KnownScales> known_;
};

class Float8Values final : public DerivedValues {
 public:
  Float8Values(std::shared_ptr<const BlockReader> reader, std::optional<int> number)
      : reader_(std::move(reader)) {
    constexpr int64_t kMostRows = 256;
    const auto& [weight, dtype, blocks] = reader_->about();
    AddSource(weight.values, sizeof(float) + 1, blocks.front() <= kMostRows ? blocks.front() : 1);
    if (number) SetNumber(*number);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const auto& [weight, dtype, blocks] = reader_->about();
    const Workspace::Buffer wide(reading.workspace, box.volume() * int64_t{sizeof(float)});
    auto* values = reinterpret_cast<float*>(wide.data());
    DT_RETURN_IF_ERROR(reader_->ReadWide(box, values, reading));
    const Box met = BlocksOf(box, blocks);
    const bool has_whole_blocks = ElementsOf(met, blocks, weight.shape) == box;
    DT_ASSIGN_OR_RETURN(const std::vector<float> scales,
                        reader_->ScalesOf(met, has_whole_blocks ? values : nullptr, reading));
    ScaleToFit(values, box, blocks, scales.data(), dtype);
    const bool is_packed = IsContiguous(box.sizes, to.strides.data());
    const Workspace::Buffer narrow(reading.workspace, is_packed ? 0 : box.volume());
    cpu::Convert(box.volume(), dtype, is_packed ? to.data : narrow.data(), DType::kF32,
                 wide.data());
    if (!is_packed) to.CopyFrom(View::Packed(narrow.data(), box, 1), box.sizes);
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<const BlockReader> reader_;
};

class InverseScales final : public DerivedValues {
 public:
  InverseScales(std::shared_ptr<const BlockReader> reader, std::optional<int> number)
      : reader_(std::move(reader)) {
    AddSource(reader_->about().weight.values, 0);
    if (number) SetNumber(*number + 1);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    DT_ASSIGN_OR_RETURN(std::vector<float> scales, reader_->ScalesOf(box, nullptr, reading));
    for (float& scale : scales) scale = 1 / scale;
    to.CopyFrom(FloatsIn(scales.data(), box), box.sizes);
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<const BlockReader> reader_;
};

}  // namespace

absl::StatusOr<Family> Quantise(const Item& weight, DType to, const std::vector<int64_t>& block,
                                Model& model) {
  constexpr int64_t kLongestBlock = int64_t{1} << 30;
  if (std::ranges::min(block) < 1 || std::ranges::max(block) > kLongestBlock)
    return Invalid("the block is ", ShapeToString(block), "; use sizes from 1 to ", kLongestBlock);
  if (weight.shape.size() < 2 || !IsFloating(weight.type->dtype) || weight.type->size() == 1) {
    return Invalid("it is ", weight.Describe(),
                   ", and only matrices of floats wider than a byte can be quantised; leave it out "
                   "of the step");
  }
  Blocks blocks(weight.shape.size() - 2, 1);
  blocks.insert(blocks.end(), block.begin(), block.end());
  DT_ASSIGN_OR_RETURN(Item wide, Cast(weight, DType::kF32));
  std::optional<int> number;
  if (IsMappedFromSources(wide, model)) number = model.sources + 2 * std::ssize(model.quantised);
  const auto reader = std::make_shared<const BlockReader>(
      model.quantised.emplace_back(std::move(wide), to, blocks));

  Family family = {weight, weight};
  family[0].type = &StoredType::Of(to);
  family[0].values = std::make_shared<Float8Values>(reader, number);
  Item& scales = family[1];
  scales.Rename(absl::StrCat(weight.name, kScaleSuffixes[0]));
  scales.type = &StoredType::Of(DType::kF32);
  scales.shape = *ShapeOfScales(weight.shape, blocks, blocks.size());
  scales.values = std::make_shared<InverseScales>(reader, number);
  scales.blocks = std::move(blocks);
  scales.layout.reset();
  scales.stored_as = nullptr;
  scales.resized.reset();
  scales.chunks = 1;
  return family;
}

absl::StatusOr<Family> QuantiseWhole(const Item& weight, DType to, bool by_row, Model& model) {
  const auto length = [&](size_t from_end) {
    return weight.shape.size() < 2 ? 1 : std::max<int64_t>(weight.shape.rbegin()[from_end], 1);
  };
  DT_ASSIGN_OR_RETURN(Family family,
                      Quantise(weight, to, {by_row ? 1 : length(1), length(0)}, model));
  // The name and the shapes are those of compressed-tensors.
  Item& scales = family[1];
  scales.Rename(absl::StrCat(weight.name, kScaleSuffixes[1]));
  if (!by_row && scales.shape == Shape{1, 1}) {
    scales.shape = {1};
    scales.values = IndexedView(scales.values, 0);
  }
  return family;
}

bool IsMappedFromSources(const Item& item, const Model& model) {
  const BoxMap* map = item.values != nullptr ? item.values->map() : nullptr;
  if (map == nullptr || model.quantised.empty()) return map != nullptr;
  int highest = 0;
  map->ForEachPart(Box::Whole(item.shape),
                   [&](const BoxMap::Part& part) { highest = std::max(highest, part.source); });
  return highest < model.sources;
}

void RaiseAmax(const float* values, const Box& box, const Blocks& blocks, float* amax) {
  ForEachRunInBlock(box, blocks, [&](Range run, int64_t block) {
    amax[block] = cpu::LargestMagnitude(values + run.begin, run.size(), amax[block]);
  });
}

absl::StatusOr<std::vector<float>> ScalesFor(std::vector<float> amax, const Quantised& about) {
  for (float& each : amax) {
    if (!std::isfinite(each)) {
      return Invalid("quantize: tensor ", Quoted(about.weight.name), " holds ", each,
                     ", which would spoil its whole block");
    }
    // PyTorch divides a number by a tensor through the tensor's reciprocal.
    each = static_cast<float>(1 / std::max<double>(each, 1e-12) * LargestOf(about.to));
  }
  return amax;
}

void ScaleToFit(float* values, const Box& box, const Blocks& blocks, const float* scales,
                DType to) {
  const float largest = LargestOf(to);
  ForEachRunInBlock(box, blocks, [&](Range run, int64_t block) {
    cpu::ScaleAndClamp(values + run.begin, run.size(), scales[block], largest);
  });
}

}  // namespace dtensor::models
