#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dtensor/dtensor/ops/float8.h"
#include "dtensor/nn/layers.h"

#pragma GCC visibility push(default)

namespace dtensor::nn {

// How the two operands of one matmul are cast. Row scales run along the dim that is summed over.
struct Float8MatMulConfig {
  friend bool operator==(const Float8MatMulConfig&, const Float8MatMulConfig&) = default;

  // Otherwise it runs in the input's dtype.
  bool enabled = true;
  DType first_dtype = DType::kE4M3;
  DType second_dtype = DType::kE4M3;
  // kTensor or kRow.
  Float8Scaling scaling = Float8Scaling::kTensor;
  // Lets a GPU sum with less than the precision of f32.
  bool fast_accumulation = false;
};

// By default, torchao's tensorwise recipe.
struct Float8Config {
  // Its rowwise recipe: all e4m3, with row scales that are powers of two.
  static Float8Config RowScaled();
  friend bool operator==(const Float8Config&, const Float8Config&) = default;

  // Of the input and the weight.
  Float8MatMulConfig output = {};
  // Of the output's gradient and the weight.
  Float8MatMulConfig input_gradient = {.first_dtype = DType::kE5M2};
  // Of the output's gradient and the input.
  Float8MatMulConfig weight_gradient = {.first_dtype = DType::kE5M2};
  bool power_of_two_scales = false;
  // Casts a fully sharded weight before it is gathered. It needs one scale for the weight.
  bool gather_weight_as_float8 = false;
  // Whether ConvertToFloat8 takes Experts too. Each expert then has scales of its own.
  bool converts_experts = true;
};

// A Linear whose matmuls are in float8. Its parameters, its output and all gradients stay in high
// precision. An input that is float8 already is not cast again, unless its row or block scales
// don't suit a matmul.
class Float8Linear final : public Linear {
 public:
  Float8Linear(World& world, int64_t in_features, int64_t out_features,
               const LinearOptions& options = {}, const Float8Config& config = {});
  // With the parameters of `linear`.
  Float8Linear(const Linear& linear, const Float8Config& config);

  const Float8Config& config() const { return config_; }

 private:
  friend struct Float8Weights;

  struct KnownScale {
    DTensor scale;
    // The weight's storage, and its version then.
    Storage storage;
    uint32_t version;
  };

  Values Forward(const Values& inputs) override;
  DTensor UseWeight();
  DTensor TakeWeightScale();
  Parameter::SharedStandIn MakeWeightCast();
  bool casts_stored_weight() const;

  const Float8Config config_;
  std::optional<KnownScale> known_scale_;
  const Parameter::SharedStandIn cast_weight_ = MakeWeightCast();
};

// Replaces each Linear inside `module`, for which `filter` holds, by a Float8Linear with the same
// parameters, and returns how many layers it has converted, Experts among them. Subclasses of
// Linear stay. Call it before Parallelize.
int ConvertToFloat8(
    Module& module, const Float8Config& config = {},
    const std::function<bool(const std::string& name, const Linear& linear)>& filter = nullptr);

// Collective. Finds the weights' scales for the next use of each Float8Linear inside `module`, with
// one all-reduce for them all. It is an error to change a weight before that use. A module that
// ConvertToFloat8 was given does the same for the converted layers, whenever it is called.
void PrecomputeFloat8Scales(Module& module);

}  // namespace dtensor::nn

#pragma GCC visibility pop
