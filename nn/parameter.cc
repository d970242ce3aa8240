#include "dtensor/nn/parameter.h"

#include <map>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/held_gradients.h"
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

DTensor Parameter::AsLeaf(const DTensor& tensor) const {
  if (!is_trainable_) return tensor.Detach();
  DTensor leaf = tensor.Detach().RequireGrad();
  autograd::Access::EdgeOf(leaf).node->name = label_;
  return leaf;
}

void Parameter::Adopt(const DTensor& tensor) {
  value_ = AsLeaf(tensor);
  on_stage_.reset();
  kept_whole_.reset();
}

const DTensor& Parameter::value() {
  if (!value_) {
    // It happens once, so it is no part of an activation checkpoint.
    const ScopedValue<autograd::Tape*> no_tape(autograd::Tape::Current(), nullptr);
    const DTensor tensor = Allocate();
    RandomStream stream = stream_;
    initializer_(tensor, stream);
    Adopt(tensor);
  }
  return *value_;
}

const DTensor& Parameter::OnStage() {
  const DTensor& whole = value();
  if (!stage_layout_) return whole;
  if (!on_stage_)
    on_stage_ = AsLeaf(OrThrow(DTensor::FromLocal(world_, whole.local(), *stage_layout_, shape_)));
  return *on_stage_;
}

struct Parameter::KeptWhole {
  DTensor whole;
  uint32_t version;
};

// The shards, and what they make.
std::pair<DTensor, DTensor> Parameter::Gather(const SharedStandIn& stand_in) {
  const OperationScope scope("gathering a parameter");
  const uint32_t version = OnStage().local().storage().version();
  const std::shared_ptr<const KeptWhole> kept = stand_in == nullptr ? kept_whole_.lock() : nullptr;
  if (kept != nullptr && kept->version == version) return {OnStage().Detach(), kept->whole};
  std::optional<GatherOrder::Gathered> gathered;
  if (gather_order_ != nullptr) gathered = gather_order_->Take(*this, stand_in);
  if (!gathered) {
    const DTensor shards = (stand_in != nullptr ? (*stand_in)(OnStage()) : OnStage()).Detach();
    const ScopedValue subject(Cause::Current().subject, label_);
    gathered = {shards, OrThrow(shards.Redistribute(used_layout_.value()))};
  }
  auto* accumulation = autograd::HeldGradients::Current();
  if (accumulation != nullptr && !regathers_ && stand_in == nullptr) {
    const auto whole = std::make_shared<const KeptWhole>(gathered->whole, version);
    kept_whole_ = whole;
    accumulation->Keep(whole);
  }
  return {std::move(gathered->shards), std::move(gathered->whole)};
}

DTensor Parameter::UseAs(const SharedStandIn& stand_in) {
  autograd::Tape* tape = autograd::Tape::Current();
  if (tape != nullptr) tape->AddRead(OnStage());
  if (!used_layout_) return stand_in != nullptr ? (*stand_in)(OnStage()) : OnStage();
  auto [shards, whole] = Gather(stand_in);
  // Only now is it known whether gradients are being recorded.
  autograd::ShareGradient(OnStage(), whole);
  if (regathers_ && (tape == nullptr || !tape->is_recomputing()))
    autograd::Access::ShardsOf(whole) = std::make_shared<const DTensor>(std::move(shards));
  return std::move(whole);
}

void Parameter::ZeroGrad() {
  if (value_ && is_trainable_) value_->SetGrad(std::nullopt);
  if (on_stage_ && is_trainable_) on_stage_->SetGrad(std::nullopt);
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
  stage_layout_.reset();
}

void Parameter::SetStageLayout(const Layout& stored, const Layout& used) {
  stage_layout_ = stored;
  used_layout_ = used == stored ? std::nullopt : std::optional(used);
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
