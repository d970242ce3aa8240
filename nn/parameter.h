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
struct ManualSharding;

#pragma GCC visibility push(default)

struct NamedParameter;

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
  // Internal. The same on this rank's pipeline stage. If several stages share the parameter, it is
  // a leaf of its own, so that each can run alone.
  const DTensor& OnStage();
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
  // Collective if it exists or `stored` has replicas; a local one then takes the values of the
  // layout's first rank. With `regathers`, what Use gathers is freed after the forward pass, and
  // gathered again by Backward.
  void SetLayout(const Layout& stored, const std::optional<Layout>& used = std::nullopt,
                 bool regathers = true);
  // Internal. For one that several stages share: its layouts on this rank's, as in SetLayout.
  void SetStageLayout(const Layout& stored, const Layout& used);
  // Internal. Collective, for the mesh's ranks, before these get layouts on it. They take their
  // names for errors, and those that don't exist yet take the random streams of its first rank.
  static void PrepareForMesh(const std::vector<NamedParameter>& parameters, const DeviceMesh& mesh);

  // For models sharded by hand; see manual_sharding.h. The mesh axes along which ranks hold the
  // same values. Unmarked, it is taken to be the same along all the model-parallel ones, and it is
  // an error if it isn't.
  std::optional<std::vector<std::string>> shared_over;
  // The mesh axes along which each rank finds only a part of its gradient.
  std::vector<std::string> gradient_summed_over;
  // Internal. What SyncSharedParameters was last given.
  std::shared_ptr<const ManualSharding> manual_sharding;

 private:
  friend class GatherOrder;
  friend class Module;

  // A gathered value that serves all the passes of AccumulateGradients.
  struct KeptWhole;

  DTensor Allocate() const;
  DTensor AsLeaf(const DTensor& tensor) const;
  std::pair<DTensor, DTensor> Gather(const SharedStandIn& stand_in);
  void Adopt(const DTensor& tensor);

  World& world_;
  const Shape shape_;
  const Initializer initializer_;
  RandomStream stream_;
  std::string name_;
  // Tells it from the other parameters on its ranks, and is the same on all of them.
  std::string label_;
  DType dtype_ = DType::kF32;
  bool is_trainable_ = true;
  std::optional<Layout> layout_;
  std::optional<Layout> used_layout_;
  bool regathers_ = true;
  std::optional<DTensor> value_;
  std::optional<Layout> stage_layout_;
  std::optional<DTensor> on_stage_;
  std::weak_ptr<const KeptWhole> kept_whole_;
  std::shared_ptr<GatherOrder> gather_order_;
};

struct NamedParameter {
  std::string name;
  std::shared_ptr<Parameter> parameter;
};

#pragma GCC visibility pop

}  // namespace dtensor::nn
