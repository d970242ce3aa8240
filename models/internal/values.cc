#include "dtensor/models/internal/values.h"

#include <algorithm>

#include "dtensor/tensor/internal/cpu/strided_loop.h"

namespace dtensor::models {
namespace {

class MemoryValues final : public Values {
 public:
  MemoryValues(std::string bytes, Dims strides)
      : bytes_(std::move(bytes)), strides_(std::move(strides)) {}

  absl::Status Read(const Box& box, const View& to, const Reading& /*reading*/) const override {
    const View whole{reinterpret_cast<std::byte*>(bytes_.data()), strides_, to.element_bytes};
    to.CopyFrom(whole.Part(box, Box::Whole(box.sizes)), box.sizes);
    return absl::OkStatus();
  }

  Hints hints() const override { return {}; }

 private:
  // A View's data is not const, though this is only read.
  mutable std::string bytes_;
  const Dims strides_;
};

}  // namespace

void View::CopyFrom(const View& source, DimsView sizes) const {
  constexpr DType kWidestFirst[] = {DType::kI64, DType::kI32, DType::kI16, DType::kU8};
  const DType lane = *std::ranges::find_if(
      kWidestFirst, [&](DType dtype) { return element_bytes % SizeOf(dtype) == 0; });
  const int64_t lanes = element_bytes / SizeOf(lane);
  if (lanes == 1) return cpu::CopyStrided(lane, sizes, data, strides, source.data, source.strides);
  const auto in_lanes = [&](Dims dims) {
    for (int64_t& stride : dims) stride *= lanes;
    dims.push_back(1);
    return dims;
  };
  Dims lane_sizes(sizes.begin(), sizes.end());
  lane_sizes.push_back(lanes);
  cpu::CopyStrided(lane, lane_sizes, data, in_lanes(strides), source.data,
                   in_lanes(source.strides));
}

SharedValues MakeMemoryValues(std::string bytes, Dims strides) {
  return std::make_shared<MemoryValues>(std::move(bytes), std::move(strides));
}

}  // namespace dtensor::models
