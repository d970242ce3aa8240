#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/dtensor/ops/random.h"

namespace dtensor::nn {

class GatherOrder;

// Fills a new parameter, in whichever layout it has.
using Initializer = std::function<void(const DTensor& tensor, RandomStream& stream)>;

Initializer Constant(double value);
// From -bound to bound.
Initializer Uniform(double bound);
Initializer Normal(double deviation);

// A tensor that is learnt. It takes no memory until it is first used, and so is made in its final
// layout, never whole. With no layout it is a local tensor. Methods throw Error.
class Parameter : public std::enable_shared_from_this<Parameter> {
 public:
  // Takes a draw of the world's random stream, so its values depend on the order of construction.
  Parameter(World& world, DimsView shape, Initializer initializer);

  World& world() const { return world_; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  // Empty for a local one.
  const std::optional<Layout>& layout() const { return layout_; }
  bool exists() const { return value_.has_value(); }
  bool is_trainable() const { return is_trainable_; }

  // As it is stored.
  const DTensor& value();
  // As a module computes with it. Collective for a fully sharded one, which is gathered.
  DTensor Use() { return UseAs(nullptr); }
  // Internal. The same for a tensor that stands in for value(), such as its cast, and has its
  // gradient. It may be made early.
  using StandIn = std::function<DTensor(const DTensor& value)>;
  using SharedStandIn = std::shared_ptr<const StandIn>;
  DTensor UseAs(const SharedStandIn& stand_in);
  bool is_gathered() const { return used_layout_.has_value(); }
  std::optional<DTensor> grad() const { return value_ ? value_->grad() : std::nullopt; }
  void ZeroGrad();

  // These three drop its gradient.
  void SetDType(DType dtype);
  void SetTrainable(bool is_trainable);
  // Collective if it exists; a local one then takes the values of the layout's first rank. With
  // `regathers`, what Use gathers is freed after the forward pass, and gathered again by Backward.
  void SetLayout(const Layout& stored, const std::optional<Layout>& used = std::nullopt,
                 bool regathers = true);

  // For models sharded by hand; see manual_sharding.h. The mesh axes along which ranks hold the
  // same values: unmarked, all the model-parallel ones.
  std::optional<std::vector<std::string>> shared_over;
  // The mesh axes along which each rank finds only a part of its gradient.
  std::vector<std::string> gradient_summed_over;

 private:
  friend class GatherOrder;
  friend class Module;

  DTensor Allocate() const;
  void Adopt(const DTensor& tensor) {
    value_ = is_trainable_ ? tensor.Detach().RequireGrad() : tensor.Detach();
  }

  World& world_;
  const Shape shape_;
  const Initializer initializer_;
  const RandomStream stream_;
  DType dtype_ = DType::kF32;
  bool is_trainable_ = true;
  std::optional<Layout> layout_;
  std::optional<Layout> used_layout_;
  bool regathers_ = true;
  std::optional<DTensor> value_;
  std::shared_ptr<GatherOrder> gather_order_;
};

struct NamedParameter {
  std::string name;
  std::shared_ptr<Parameter> parameter;
};

}  // namespace dtensor::nn
