#include "dtensor/nn/parameter.h"

#include <map>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/replicas.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/gather_order.h"

namespace dtensor::nn {
namespace {

// Two models on the same ranks may have equal names, and are told apart by their order.
std::string NewLabel(World& world, std::string_view name, const Layout& layout) {
  struct LabelCounts : std::map<uint64_t, int> {};
  const int count =
      ++world.Cache<LabelCounts>()[Hasher().AddBytes(name).Add(layout.ranks()).value()];
  return absl::StrCat(name.empty() ? "a parameter" : Quoted(name),
                      count > 1 ? absl::StrCat(" (number ", count, ")") : "");
}

// Ranks that were seeded differently would otherwise make replicas that differ.
void TakeFirstRanksSeeds(World& world, const DeviceMesh& mesh, absl::Span<uint64_t> seeds) {
  if (!mesh.Contains(world.rank())) return;
  const Tensor words = OrThrow(Tensor::Borrow(seeds.data(), {std::ssize(seeds)}, DType::kI64));
  OrThrow(Broadcast(world, mesh.ranks(), words, mesh.ranks()[0]));
}

}  // namespace

Initializer Constant(double value) {
  return [=](const DTensor& tensor, RandomStream&) { tensor.local().Fill(value); };
}

Initializer Uniform(double bound) {
  return [=](const DTensor& tensor, RandomStream& stream) {
    FillUniform(tensor, -bound, bound, &stream);
  };
}

Initializer Normal(double deviation) {
  return [=](const DTensor& tensor, RandomStream& stream) {
    FillNormal(tensor, 0, deviation, &stream);
  };
}

Parameter::Parameter(World& world, DimsView shape, Initializer initializer)
    : world_(world),
      shape_(shape.begin(), shape.end()),
      initializer_(std::move(initializer)),
      // A stream of its own, since an initialiser may draw more than once.
      stream_{Hasher()
                  .Add(DefaultRandomStream(world).seed)
                  .Add(DefaultRandomStream(world).draws++)
                  .value()} {
  OrThrow(CheckShape(shape, dtype_));
}

DTensor Parameter::Allocate() const {
  if (layout_) return OrThrow(DTensor::Empty(world_, shape_, dtype_, *layout_));
  return DTensor::Local(world_, Tensor::Empty(shape_, dtype_, world_.allocator()));
}

void Parameter::Adopt(const DTensor& tensor) {
  value_ = is_trainable_ ? tensor.Detach().RequireGrad() : tensor.Detach();
  if (is_trainable_) autograd::Access::EdgeOf(*value_).node->name = label_;
}

const DTensor& Parameter::value() {
  if (!value_) {
    const DTensor tensor = Allocate();
    RandomStream stream = stream_;
    initializer_(tensor, stream);
    Adopt(tensor);
  }
  return *value_;
}

DTensor Parameter::UseAs(const SharedStandIn& stand_in) {
  const auto stored = [&] { return stand_in != nullptr ? (*stand_in)(value()) : value(); };
  if (!used_layout_) return stored();
  const Layout to = *used_layout_;
  const OperationScope scope("gathering a parameter");
  std::optional<GatherOrder::Gathered> gathered;
  if (gather_order_ != nullptr) gathered = gather_order_->Take(*this, stand_in);
  if (!gathered) {
    const DTensor shards = stored().Detach();
    const ScopedValue subject(Cause::Current().subject, label_);
    gathered = {shards, OrThrow(shards.Redistribute(to))};
  }
  // Only now is it known whether gradients are being recorded.
  autograd::ShareGradient(value(), gathered->whole);
  if (regathers_)
    autograd::Access::ShardsOf(gathered->whole) =
        std::make_shared<const DTensor>(std::move(gathered->shards));
  return std::move(gathered->whole);
}

void Parameter::ZeroGrad() {
  if (value_ && is_trainable_) value_->SetGrad(std::nullopt);
}

void Parameter::SetDType(DType dtype) {
  if (dtype != DType::kF32 && dtype != DType::kBF16 && dtype != DType::kF16)
    ThrowInvalid("a parameter is f32, bf16 or f16, not ", ToString(dtype));
  dtype_ = dtype;
  if (value_) Adopt(autograd::Access::Like(*value_, math::Cast(value_->local(), dtype)));
}

void Parameter::SetTrainable(bool is_trainable) {
  is_trainable_ = is_trainable;
  if (value_) Adopt(*value_);
}

void Parameter::SetLayout(const Layout& stored, const std::optional<Layout>& used, bool regathers) {
  for (const Layout& layout : {stored, used.value_or(stored)}) {
    OrThrow(BoundLayout::Create(layout, shape_).status());
    if (layout.reduction()) ThrowInvalid("a parameter can't be Partial, as in ", layout.ToString());
  }
  label_ = NewLabel(world_, name_, stored);
  if (value_) {
    Adopt(OrThrow(value_->is_local() ? DTensor::Distribute(world_, value_->local(), stored)
                                     : value_->Redistribute(stored)));
  } else if (name_.empty() && (ops::ReplicatedAxes(stored) != 0 ||
                               ops::RepeatsShards(OrThrow(BoundLayout::Create(stored, shape_))))) {
    // PrepareForMesh has done this for those that it named.
    TakeFirstRanksSeeds(world_, stored.mesh(), {&stream_.seed, 1});
  }
  layout_ = stored;
  used_layout_ = used == stored ? std::nullopt : used;
  regathers_ = regathers;
  gather_order_ = nullptr;
}

void Parameter::PrepareForMesh(const std::vector<NamedParameter>& parameters,
                               const DeviceMesh& mesh) {
  if (parameters.empty()) return;
  auto seeds = VectorOf(parameters, [](auto& named) { return named.parameter->stream_.seed; });
  TakeFirstRanksSeeds(parameters[0].parameter->world_, mesh, absl::MakeSpan(seeds));
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].parameter->name_ = parameters[i].name;
    parameters[i].parameter->stream_.seed = seeds[i];
  }
}

}  // namespace dtensor::nn
