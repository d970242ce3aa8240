#include "dtensor/checkpoint/internal/float8_state.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/dtensor/internal/graph.h"

namespace dtensor::checkpoint {
namespace {

constexpr const char* kInverseScaleSuffix = "_scale_inv";

// Only reciprocals are ever multiplied by, and 1 / (1 / (1 / x)) rounds as 1 / x does. So a loaded
// tensor has exactly the values of the saved one.
Tensor Reciprocals(const Tensor& scales) {
  std::vector<float> values = scales.ToVector<float>();
  for (float& value : values) value = 1 / value;
  return Tensor::FromVector(scales.shape(), values);
}

}  // namespace

absl::StatusOr<StateDict> AsStored(const StateDict& state) try {
  StateDict stored;
  for (const auto& [name, tensor] : state) {
    stored.emplace(name, tensor.payload());
    if (!tensor.has_scale()) continue;
    const std::string scale_name = name + kInverseScaleSuffix;
    if (state.contains(scale_name))
      return Invalid("the scales of ", Quoted(name), " need the name ", Quoted(scale_name),
                     ", which is taken");
    const DTensor& scale = tensor.scale();
    DT_ASSIGN_OR_RETURN(DTensor inverse,
                        DTensor::FromLocal(scale.world(), Reciprocals(scale.local()),
                                           scale.layout(), scale.shape()));
    stored.emplace(scale_name, std::move(inverse));
  }
  return stored;
} catch (const Error& error) {
  return error.status();
}

absl::StatusOr<StateDict> AsLoaded(const StateDict& state) {
  for (const auto& [name, tensor] : state) {
    if (!tensor.has_scale() || !autograd::Access::ScaleOf(tensor).is_of_a_part) continue;
    return Invalid(Quoted(name),
                   " is a part of a float8 tensor, and shares its scale with the rest; load the "
                   "whole, or cast a tensor of its own");
  }
  return AsStored(state);
}

absl::Status TakeLoadedScales(const StateDict& state, const StateDict& stored) try {
  for (const auto& [name, tensor] : state) {
    if (tensor.has_scale())
      tensor.scale().local().CopyFrom(Reciprocals(stored.at(name + kInverseScaleSuffix).local()));
  }
  return absl::OkStatus();
} catch (const Error& error) {
  return error.status();
}

}  // namespace dtensor::checkpoint
