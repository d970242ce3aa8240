#include "dtensor/dtensor/distributed_tensor.h"

#include <ostream>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/agreement.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/redistribute/internal/redistribution.h"
#include "dtensor/redistribute/plan.h"

namespace dtensor {
namespace {

constexpr std::string_view kLocalAxis = "this_rank";

absl::StatusOr<BoundLayout> Bind(const World& world, const Layout& layout, DimsView shape,
                                 DType dtype) {
  DT_RETURN_IF_ERROR(CheckRanksInWorld(layout, world));
  DT_ASSIGN_OR_RETURN(BoundLayout bound, BoundLayout::Create(layout, shape));
  DT_RETURN_IF_ERROR(CheckDType(bound, dtype));
  return bound;
}

// For a Partial whose value is known: the other ranks hold the value itself.
bool HoldsIdentity(const Layout& layout, int rank) {
  const std::optional<Reduction> reduction = layout.reduction();
  return (reduction == Reduction::kSum || reduction == Reduction::kProd) &&
         layout.mesh().Contains(rank) && layout.AddendOf(rank) != 0;
}

}  // namespace

DTensor DTensor::Given(DTensor tensor) {
  if (tensor.local_.drops_gradient() && IsFloating(tensor.dtype()) && autograd::IsRecording())
    tensor.edge_.gap = autograd::Gap::kFullTensor;
  tensor.local_.set_drops_gradient(false);
  return tensor;
}

absl::StatusOr<DTensor> DTensor::FromLocal(World& world, Tensor local, const Layout& layout,
                                           DimsView shape, Check check) {
  const bool is_member = layout.mesh().Contains(world.rank());
  if (check == Check::kAcrossRanks && is_member) {
    DT_ASSIGN_OR_RETURN(const auto shapes, GatherLocalShapes(world, local, layout, shape));
    DT_ASSIGN_OR_RETURN(BoundLayout bound, Bind(world, layout, shape, local.dtype()));
    DT_RETURN_IF_ERROR(CheckEachLocalShape(bound, shapes));
    DTensor tensor = Given(DTensor(world, std::move(bound), std::move(local)));
    DT_RETURN_IF_ERROR(CheckReplicas(tensor));
    return tensor;
  }
  DT_ASSIGN_OR_RETURN(BoundLayout bound, Bind(world, layout, shape, local.dtype()));
  if (!is_member && local.num_elements() == 0) return Empty(world, shape, local.dtype(), layout);
  if (const absl::Status fits = CheckLocalShape(bound, world.rank(), local.shape()); !fits.ok()) {
    return world.Poison(fits);
  }
  return Given(DTensor(world, std::move(bound), std::move(local)));
}

absl::StatusOr<DTensor> DTensor::FromLocal(World& world, Tensor local, const Layout& layout) {
  if (!layout.mesh().Contains(world.rank())) {
    return Invalid("rank ", world.rank(),
                   " is outside the layout, so nobody tells it the shape; pass the shape");
  }
  DT_ASSIGN_OR_RETURN(const auto shapes, GatherLocalShapes(world, local, layout, {}));
  DT_ASSIGN_OR_RETURN(BoundLayout bound, InferLayout(layout, shapes));
  DT_RETURN_IF_ERROR(CheckDType(bound, local.dtype()));
  return Given(DTensor(world, std::move(bound), std::move(local)));
}

absl::StatusOr<DTensor> DTensor::Distribute(World& world, const Tensor& whole, const Layout& layout,
                                            std::optional<int> root) {
  const int origin = root.value_or(layout.ranks().front());
  DT_ASSIGN_OR_RETURN(const Layout at_root, Layout::Replicated({origin}));
  DT_RETURN_IF_ERROR(CheckRanksInWorld(at_root, world));
  DT_RETURN_IF_ERROR(CheckRanksInWorld(layout, world));
  std::vector<int> group = layout.ranks();
  if (!layout.mesh().Contains(origin)) group.push_back(origin);
  if (world.rank() != origin && !layout.mesh().Contains(world.rank())) {
    if (whole.defined()) return Empty(world, whole.shape(), whole.dtype(), layout);
    return Invalid("rank ", world.rank(),
                   " is neither the root nor in the layout, so nobody tells it the shape; pass a "
                   "tensor like the root's");
  }
  if (world.rank() == origin && !whole.defined()) {
    return world.Poison(Invalid("Distribute: the root has no tensor"));
  }
  DT_ASSIGN_OR_RETURN(const TensorType type, BroadcastType(world, group, whole, origin));
  DT_ASSIGN_OR_RETURN(DTensor result, Empty(world, type.shape, type.dtype, layout));
  DT_ASSIGN_OR_RETURN(const DTensor source, world.rank() == origin
                                                ? FromLocal(world, whole, at_root, type.shape)
                                                : Empty(world, type.shape, type.dtype, at_root));
  DT_RETURN_IF_ERROR(source.Detach().RedistributeInto(result));
  result.local_.set_drops_gradient(whole.drops_gradient());
  return Given(std::move(result));
}

absl::StatusOr<DTensor> DTensor::FromWhole(World& world, const Tensor& whole,
                                           const Layout& layout) try {
  DT_ASSIGN_OR_RETURN(DTensor tensor, Empty(world, whole.shape(), whole.dtype(), layout));
  if (HoldsIdentity(layout, world.rank())) {
    tensor.local_.Fill(IdentityOf(*layout.reduction(), whole.dtype()));
  } else {
    for (const Piece& piece : tensor.Pieces())
      tensor.LocalView(piece).CopyFrom(whole.Slice(piece.box));
  }
  tensor.local_.set_drops_gradient(whole.drops_gradient());
  return Given(std::move(tensor));
} catch (const Error& error) {
  return world.Poison(error.status());
}

DTensor DTensor::Local(World& world, Tensor tensor) {
  struct LocalLayout : std::optional<Layout> {};
  auto& layout = world.Cache<LocalLayout>();
  if (!layout) {
    const DeviceMesh mesh =
        OrThrow(DeviceMesh::Create({{std::string(kLocalAxis), 1}}, {world.rank()}));
    layout.emplace(OrThrow(Layout::Create(mesh, {Replicate{}})));
  }
  if (!tensor.defined()) ThrowInvalid("Local: the tensor is a placeholder, with no storage");
  BoundLayout bound = OrThrow(BoundLayout::Create(*layout, tensor.shape()));
  return Given(DTensor(world, std::move(bound), std::move(tensor)));
}

bool DTensor::is_local() const {
  const DeviceMesh& mesh = layout().mesh();
  return mesh.size() == 1 && mesh.names()[0] == kLocalAxis;
}

absl::StatusOr<DTensor> DTensor::Empty(World& world, DimsView shape, DType dtype,
                                       const Layout& layout) {
  DT_ASSIGN_OR_RETURN(BoundLayout bound, Bind(world, layout, shape, dtype));
  absl::StatusOr<Tensor> local =
      Tensor::Allocate(bound.LocalShape(world.rank()), dtype, world.allocator());
  if (!local.ok()) return world.Poison(local.status());
  return DTensor(world, std::move(bound), *std::move(local));
}

absl::StatusOr<DTensor> DTensor::Zeros(World& world, DimsView shape, DType dtype,
                                       const Layout& layout) {
  return Full(world, shape, 0, dtype, layout);
}

absl::StatusOr<DTensor> DTensor::Full(World& world, DimsView shape, Scalar value, DType dtype,
                                      const Layout& layout) try {
  DT_ASSIGN_OR_RETURN(DTensor tensor, Empty(world, shape, dtype, layout));
  tensor.local_.Fill(HoldsIdentity(layout, world.rank()) ? IdentityOf(*layout.reduction(), dtype)
                                                         : value);
  return tensor;
} catch (const Error& error) {
  return world.Poison(error.status());
}

Tensor DTensor::LocalView(const Piece& piece, const Box& box) const {
  if (box.ndim() != piece.box.ndim() || !piece.box.Contains(box))
    ThrowInvalid("box ", box.ToString(), " is outside the piece ", piece.box.ToString());
  Box inside = box;
  for (int dim = 0; dim < box.ndim(); ++dim) inside.offsets[dim] -= piece.box.offsets[dim];
  if (local_.ndim() == box.ndim()) {
    return local().Slice({piece.local_offsets, piece.box.sizes}).Slice(inside);
  }
  return local()
      .Slice({piece.local_offsets, {piece.box.volume()}})
      .Reshape(piece.box.sizes)
      .Slice(inside);
}

absl::StatusOr<Tensor> DTensor::FullTensor() const {
  if (has_scale())
    return Invalid("a Tensor can't hold a float8 scale; gather FromFloat8(x), or x.payload()");
  const DeviceMesh& mesh = layout().mesh();
  DT_ASSIGN_OR_RETURN(DTensor whole,
                      Redistribute(std::vector<Placement>(mesh.ndim(), Replicate{})));
  if (!whole.edge_.is_empty()) {
    whole.local_.set_drops_gradient(true);
  } else if (whole.local_.storage().is_unique()) {
    whole.local_.set_drops_gradient(std::nullopt);
  }
  return std::move(whole.local_);
}

std::string DTensor::ToString() const {
  std::string text = absl::StrCat("DTensor ", TypeToString(dtype(), shape()), " on ",
                                  layout().ToString(), "; rank ", world_->rank(), " holds ");
  const std::vector<Piece> pieces = Pieces();
  if (pieces.empty()) return text + "nothing";
  if (layout().reduction()) {
    absl::StrAppend(&text, "addend ", layout().AddendOf(world_->rank()), " of ");
  }
  absl::StrAppend(&text, absl::StrJoin(pieces, " and ", [](std::string* out, const Piece& piece) {
    *out += piece.box.ToString();
  }));
  return absl::StrCat(text, "\n", local().ValuesToString(),
                      has_scale() ? "\nover the scale " + scale().local().ValuesToString() : "");
}

std::ostream& operator<<(std::ostream& out, const DTensor& tensor) {
  return out << tensor.ToString();
}

}  // namespace dtensor
