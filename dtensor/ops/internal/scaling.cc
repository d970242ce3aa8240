#include "dtensor/dtensor/ops/internal/scaling.h"

#include <algorithm>
#include <cmath>

#include "absl/functional/function_ref.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/tensor/internal/math/float8.h"

namespace dtensor::ops {
namespace {

using autograd::Access;

// A box of whole blocks, or of one part of a block, along each dim.
struct Region {
  // With each dim made two: the block, and the place in it.
  Tensor Of(const DTensor& x) const {
    if (block.empty()) return x.local();
    Shape shape;
    for (int dim = 0; dim < box.ndim(); ++dim)
      shape.insert(shape.end(), {blocks.sizes[dim], box.sizes[dim] / blocks.sizes[dim]});
    return x.LocalView(*piece, box).View(shape);
  }
  Tensor ScalesOf(const DTensor& scale) const {
    if (block.empty()) return scale.local();
    Shape shape;
    for (const int64_t count : blocks.sizes) shape.insert(shape.end(), {count, 1});
    const std::vector<Piece> pieces = scale.Pieces();
    const auto held =
        std::ranges::find_if(pieces, [&](const Piece& each) { return each.box.Contains(blocks); });
    return scale.LocalView(*held, blocks).View(shape);
  }

  DimsView block;
  const Piece* piece = nullptr;
  Box box = {};
  Box blocks = {};
};

using RegionVisitor = absl::FunctionRef<void(const Region&)>;

// Elements 100 to 400, in blocks of 128, are 100 to 128, 128 to 384 and 384 to 400.
void CutAtBlocks(Region region, int dim, RegionVisitor visit) {
  if (dim == region.box.ndim()) {
    region.blocks = BlocksOf(region.box, region.block);
    return visit(region);
  }
  const int64_t block = std::max<int64_t>(region.block[dim], 1), begin = region.box.offsets[dim],
                end = region.box.end(dim);
  const int64_t first = std::min((begin + block - 1) / block * block, end),
                last = std::max(end / block * block, first);
  for (const Range part : {Range{begin, first}, Range{first, last}, Range{last, end}}) {
    region.box.offsets[dim] = part.begin;
    region.box.sizes[dim] = part.size();
    if (!part.empty()) CutAtBlocks(region, dim + 1, visit);
  }
}

void ForEachRegion(const DTensor& x, DimsView block, RegionVisitor visit) {
  const RankThreads threads(x.world());
  if (x.local().num_elements() == 0) return;
  if (block.empty()) return visit({block});
  for (const Piece& piece : x.Pieces()) CutAtBlocks({block, &piece, piece.box}, 0, visit);
}

DTensor NewLike(World& world, const BoundLayout& layout, DType dtype) {
  const absl::StatusOr<Tensor> local =
      Tensor::Allocate(layout.LocalShape(world.rank()), dtype, world.allocator());
  if (!local.ok()) throw Error(world.Poison(local.status()));
  return Access::Make(world, layout, *local);
}

// Without its scale, and where the kernels run.
DTensor OnDevice(const DTensor& x) { return Access::Like(x, x.local().To(x.world().device())); }

// The axes along which ranks hold different elements of one block.
std::vector<int> AxesInsideBlocks(const Layout& payload, const Layout& scale) {
  return IndicesWhere(payload.mesh().ndim(), [&](int axis) {
    const bool is_cut = payload.mesh_spec() == nullptr ||
                        std::holds_alternative<Shard>(payload.mesh_spec()->placements[axis]);
    return is_cut && scale.mesh_spec()->placements[axis] == Placement(Replicate{});
  });
}

}  // namespace

Tensor LocalAmax(const DTensor& x, DimsView block) {
  World& world = x.world();
  const DTensor values = OnDevice(x),
                amax = NewLike(world, ScaleLayout(world, x.bound_layout(), block), DType::kF32);
  amax.local().Fill(0);
  ForEachRegion(values, block, [&](const Region& region) {
    const Tensor so_far = region.ScalesOf(amax),
                 own = Tensor::Empty(so_far.shape(), DType::kF32, world.allocator());
    math::Reduce(own, math::Fold::kMagnitude, region.Of(values));
    math::Map(so_far, math::Function::kMaximum, so_far, own);
  });
  return amax.local();
}

DTensor DynamicScale(const DTensor& x, DimsView block, DType dtype, bool power_of_two) {
  World& world = x.world();
  const BoundLayout layout = ScaleLayout(world, x.bound_layout(), block);
  const DeviceMesh& mesh = x.layout().mesh();
  Tensor amax = LocalAmax(x, block);
  if (const auto axes = AxesInsideBlocks(x.layout(), layout.layout());
      !axes.empty() && mesh.Contains(world.rank())) {
    amax = OrThrow(AllReduce(world, mesh.GroupAlong(axes, world.rank()), amax, Reduction::kMax));
  }
  return Access::Make(world, layout, math::ScaleOfAmax(amax, dtype, power_of_two));
}

DTensor Quantized(const DTensor& x, const DTensor& scale, DimsView block, DType dtype) {
  const DTensor values = OnDevice(x), scales = OnDevice(scale);
  DTensor payload = NewLike(x.world(), x.bound_layout(), dtype);
  ForEachRegion(values, block, [&](const Region& region) {
    math::Quantize(region.Of(payload), region.Of(values), region.ScalesOf(scales));
  });
  Access::SetScale(payload, {scales, Dims(block.begin(), block.end()), x.dtype()});
  autograd::ShareGradient(x, payload);
  return payload;
}

DTensor Dequantized(const DTensor& x, DType dtype) {
  const DTensor payload = OnDevice(x);
  const DTensor inverse =
      Access::Like(x.scale(), math::Reciprocal(x.scale().local().To(x.world().device())));
  DTensor values = NewLike(x.world(), x.bound_layout(), dtype);
  ForEachRegion(payload, Access::ScaleOf(x).block, [&](const Region& region) {
    math::Dequantize(region.Of(values), region.Of(payload), region.ScalesOf(inverse));
  });
  autograd::Record(
      {&x, 1}, {&values, 1},
      [original = x.original_dtype()](absl::Span<const DTensor> gradients) -> autograd::Gradients {
        return {Access::Like(gradients[0], math::Cast(gradients[0].local(), original))};
      });
  return values;
}

DTensor WithScaleOf(const DTensor& payload, const DTensor& like) {
  if (!like.has_scale()) return payload;
  World& world = payload.world();
  const BoundLayout layout = ScaleLayout(world, payload.bound_layout(), {});
  // A rank outside a layout has no scale, and no values for one.
  const Shape shape = layout.LocalShape(world.rank());
  const Tensor& own = like.scale().local();
  const bool is_view = payload.local().storage().block() == like.local().storage().block();
  const Tensor scale = own.shape() != shape ? Tensor::Full(shape, 1, DType::kF32, world.allocator())
                       : is_view            ? own
                                            : own.Clone();
  const bool is_part = Access::ScaleOf(like).is_of_a_part ||
                       payload.local().num_elements() != like.local().num_elements();
  DTensor scaled = payload;
  Access::SetScale(
      scaled, {Access::Make(world, layout, scale), {}, like.original_dtype(), is_view && is_part});
  return scaled;
}

void ExpectOneScale(const DTensor& x) {
  if (!x.has_scale() || Access::ScaleOf(x).is_per_tensor()) return;
  Fail(kNeedsOneScale);
}

void ExpectEqualScales(const DTensor& local, const std::vector<int>& ranks) {
  ExpectOneScale(local);
  World& world = local.world();
  if (!local.has_scale() || ranks.size() == 1 || std::ranges::count(ranks, world.rank()) == 0)
    return;
  const auto scales =
      OrThrow(AllGather(world, ranks, local.scale().local().View({1}))).ToVector<float>();
  for (size_t i = 1; i < scales.size(); ++i) {
    if (scales[i] == scales[0] || (std::isnan(scales[i]) && std::isnan(scales[0]))) continue;
    Fail("rank ", ranks[0], " has the scale ", scales[0], " and rank ", ranks[i], " has ",
         scales[i], "; cast with ToFloat8(group, x), which gives them one");
  }
}

DTensor Arriving(const DTensor& x, const Layout& to) {
  if (x.world().options().overlap_bytes == 0) return OrThrow(x.Redistribute(to));
  auto [handle, moved] = Access::Unpacked(x.RedistributeAsync(to));
  if (!moved) OrThrow(InOperation(handle.Wait()));
  Float8Scale scale = Access::ScaleOf(*moved);
  scale.arrival = std::make_shared<Handle>(std::move(handle));
  Access::SetScale(*moved, std::move(scale));
  return *std::move(moved);
}

}  // namespace dtensor::ops
