#include "dtensor/models/internal/quantising.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/views.h"
#include "dtensor/tensor/internal/cpu/convert.h"

namespace dtensor::models {
namespace {

// A fixed count lets the compiler vectorise a loop.
constexpr int64_t kLanes = 32;

float LargestOf(DType float8) { return float8 == DType::kE4M3 ? 448 : 57344; }

// Reads a weight in f32, and finds its scales.
class BlockReader {
 public:
  explicit BlockReader(Quantised about) : about_(std::move(about)) {}

  const Quantised& about() const { return about_; }

  absl::Status ReadWide(const Box& box, float* values, const Reading& reading) const {
    return about_.weight.values->Read(
        box, View::Packed(reinterpret_cast<std::byte*>(values), box, sizeof(float)), reading);
  }

  // A slab at a time, since one block may be larger than the memory allowed.
  absl::StatusOr<std::vector<float>> ReadScales(const Box& wanted, Reading reading) const {
    constexpr int64_t kSlab = 16 << 10;
    reading.counts = false;
    std::vector<float> amax(wanted.volume()), part;
    const View all = View::Packed(reinterpret_cast<std::byte*>(amax.data()), wanted, sizeof(float));
    const Box elements = ElementsOf(wanted, about_.blocks, about_.weight.shape);
    const Workspace::Buffer buffer(reading.workspace, kSlab * sizeof(float));
    auto* values = reinterpret_cast<float*>(buffer.data());
    absl::Status status;
    for (int64_t at = 0; at < elements.volume() && status.ok(); at += kSlab) {
      ForEachBoxOfRange(
          elements, {at, std::min(at + kSlab, elements.volume())}, [&](const Box& box) {
            status.Update(ReadWide(box, values, reading));
            const Box met = BlocksOf(box, about_.blocks);
            part.resize(met.volume());
            const View packed =
                View::Packed(reinterpret_cast<std::byte*>(part.data()), met, sizeof(float));
            packed.CopyFrom(all.Part(met, wanted), met.sizes);
            RaiseAmax(values, box, about_.blocks, part.data());
            all.Part(met, wanted).CopyFrom(packed, met.sizes);
          });
    }
    DT_RETURN_IF_ERROR(status);
    return ScalesFor(std::move(amax), about_);
  }

 private:
  const Quantised about_;
};

class Float8Values final : public DerivedValues {
 public:
  Float8Values(const Quantised& about, std::optional<int> number) : reader_(about) {
    AddSource(about.weight.values, sizeof(float) + 1, about.blocks.front());
    if (number) SetNumber(*number);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    const auto& [weight, dtype, blocks] = reader_.about();
    const Workspace::Buffer wide(reading.workspace, box.volume() * int64_t{sizeof(float)});
    auto* values = reinterpret_cast<float*>(wide.data());
    DT_RETURN_IF_ERROR(reader_.ReadWide(box, values, reading));
    const Box met = BlocksOf(box, blocks);
    std::vector<float> scales(met.volume());
    if (ElementsOf(met, blocks, weight.shape) == box) {
      RaiseAmax(values, box, blocks, scales.data());
      DT_ASSIGN_OR_RETURN(scales, ScalesFor(std::move(scales), reader_.about()));
    } else {
      DT_ASSIGN_OR_RETURN(scales, reader_.ReadScales(met, reading));
    }
    ScaleToFit(values, box, blocks, scales.data(), dtype);
    const Workspace::Buffer narrow(reading.workspace, box.volume());
    cpu::Convert(box.volume(), dtype, narrow.data(), DType::kF32, wide.data());
    to.CopyFrom(View::Packed(narrow.data(), box, 1), box.sizes);
    return absl::OkStatus();
  }

 private:
  const BlockReader reader_;
};

class InverseScales final : public DerivedValues {
 public:
  InverseScales(const Quantised& about, std::optional<int> number) : reader_(about) {
    AddSource(about.weight.values, 0);
    if (number) SetNumber(*number + 1);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    DT_ASSIGN_OR_RETURN(std::vector<float> scales, reader_.ReadScales(box, reading));
    for (float& scale : scales) scale = 1 / scale;
    to.CopyFrom(View::Packed(reinterpret_cast<std::byte*>(scales.data()), box, sizeof(float)),
                box.sizes);
    return absl::OkStatus();
  }

 private:
  const BlockReader reader_;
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
  const Quantised& about = model.quantised.emplace_back(std::move(wide), to, blocks);

  Family family = {weight, weight};
  family[0].type = &StoredType::Of(to);
  family[0].values = std::make_shared<Float8Values>(about, number);
  Item& scales = family[1];
  scales.Rename(absl::StrCat(weight.name, kScaleSuffixes[0]));
  scales.type = &StoredType::Of(DType::kF32);
  scales.shape = *ShapeOfScales(weight.shape, blocks, blocks.size());
  scales.values = std::make_shared<InverseScales>(about, number);
  scales.blocks = std::move(blocks);
  scales.layout.reset();
  scales.stored_as = nullptr;
  scales.resized.reset();
  scales.chunks = 1;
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

// Magnitudes order as their bits do, with NaN above all.
void RaiseAmax(const float* values, const Box& box, const Blocks& blocks, float* amax) {
  ForEachRunInBlock(box, blocks, [&](Range run, int64_t block) {
    int32_t most = std::bit_cast<int32_t>(amax[block]);
    const auto raise = [&](int64_t at) {
      most = std::max(most, std::bit_cast<int32_t>(values[at]) & INT32_MAX);
    };
    for (; run.size() >= kLanes; run.begin += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) raise(run.begin + lane);
    }
    for (; !run.empty(); ++run.begin) raise(run.begin);
    amax[block] = std::bit_cast<float>(most);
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
    const auto fit = [values, largest, scale = scales[block]](int64_t at) {
      values[at] = std::min(std::max(values[at] * scale, -largest), largest);
    };
    for (; run.size() >= kLanes; run.begin += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) fit(run.begin + lane);
    }
    for (; !run.empty(); ++run.begin) fit(run.begin);
  });
}

}  // namespace dtensor::models
