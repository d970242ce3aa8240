// Slice, Split and Concat. Along a dim that one axis cuts, each rank keeps what it holds where a
// layout can say so: a fused weight's sections come apart, and go together, for nothing.

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/dtensor/ops/internal/signature.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/placement/internal/cut.h"

namespace dtensor {
namespace ops {
namespace {

// The one axis that cuts `dim`, if the layout can stay as it is; otherwise -1.
int LoneAxis(const Layout& layout, int dim) {
  const std::vector<int> axes = AxesThatCut(layout, {dim});
  if (axes.size() != 1 || layout.reduction().value_or(Reduction::kSum) != Reduction::kSum)
    return -1;
  for (const Placement& placement : layout.mesh_spec()->placements) {
    const auto* shard = std::get_if<Shard>(&placement);
    if (shard != nullptr && !shard->repeat.empty()) return -1;
  }
  return axes[0];
}

const Shard& ShardOf(const Layout& layout, int axis) {
  return std::get<Shard>(layout.mesh_spec()->placements[axis]);
}

Layout WithShard(const Layout& layout, int axis, Shard shard) {
  MeshSpec spec = *layout.mesh_spec();
  spec.placements[axis] = std::move(shard);
  return OrThrow(Layout::Create(std::move(spec)));
}

// How `range` is cut among the ranks that hold it, if each holds one run, in their order.
std::optional<Shard> ShardOfRange(const Cut& cut, int64_t length, Range range) {
  Shard shard{.dim = cut.shard->dim};
  int64_t next = range.begin;
  bool is_plain = true;
  for (int64_t index = 0; index < cut.parts; ++index) {
    const int64_t first = next;
    for (const Range& held : cut.Apply(WholeDim(length), index)) {
      const Range part{std::max(held.begin, range.begin), std::min(held.end, range.end)};
      if (part.empty()) continue;
      if (part.begin != next) return std::nullopt;
      next = part.end;
    }
    shard.sizes.push_back(next - first);
    is_plain &= next - first == ChunkPart(range.size(), cut.parts, index).size();
  }
  if (is_plain) shard.sizes.clear();
  return shard;
}

// Every operand has the letters of `like`, but none for `dim`.
std::string DimsAround(const DTensor& like, int dim, size_t inputs, size_t outputs) {
  std::string letters = Letters(static_cast<int>(like.shape().size()));
  letters[dim] = '_';
  return absl::StrCat(absl::StrJoin(std::vector(inputs, letters), ","), "->",
                      absl::StrJoin(std::vector(outputs, letters), ","));
}

// The ranges follow each other.
std::vector<DTensor> TakeRanges(const DTensor& x, int dim, const std::vector<Range>& ranges) {
  Operator op{.name = "Slice",
              .rule = {.dims = DimsAround(x, dim, 1, ranges.size()), .linear_in = {{0}}},
              .scales = Operator::Scales::kPassOn};
  const int64_t length = x.shape()[dim];
  const int axis = LoneAxis(x.layout(), dim);
  for (const Range& range : ranges) {
    op.rule.shapes.emplace_back(x.shape())[dim] = range.size();
    if (axis < 0) continue;
    const auto shard = ShardOfRange(
        {axis, x.layout().mesh().shape()[axis], ShardOf(x.layout(), axis)}, length, range);
    if (shard) op.output_layouts.push_back(WithShard(x.layout(), axis, *shard));
  }
  if (op.output_layouts.size() != ranges.size()) op.output_layouts.clear();

  // Where the first range starts in the local tensor.
  int64_t start = ranges[0].begin;
  if (const auto place = x.layout().mesh().CoordinatesOf(x.world().rank());
      place && !op.output_layouts.empty()) {
    start = 0;
    const Cut cut(axis, x.layout().mesh().shape()[axis], ShardOf(x.layout(), axis));
    for (const Range& held : cut.Apply(WholeDim(length), (*place)[axis])) {
      start += std::clamp<int64_t>(ranges[0].begin - held.begin, 0, held.size());
    }
  }
  const int count = static_cast<int>(ranges.size());
  op.forward = [=](LocalForward& call) {
    for (int64_t i = 0, at = start; i < count; at += call.output_shape(i++)[dim]) {
      call.SetOutput(i, call.input(0).Slice(dim, at, at + call.output_shape(i)[dim]));
    }
  };
  op.backward = [=](LocalBackward& call) {
    const Tensor& whole = call.NewGradient(0);
    whole.Slice(dim, 0, start).Fill(0);
    int64_t at = start;
    for (int i = 0; i < count; at += call.output_gradient(i++).size(dim)) {
      whole.Slice(dim, at, at + call.output_gradient(i).size(dim))
          .CopyFrom(call.output_gradient(i));
    }
    whole.Slice(dim, at, whole.size(dim)).Fill(0);
  };
  return ApplyForAllOutputs(op, {&x, 1});
}

// With the tensors as its sections, if they are all cut alike.
std::vector<Layout> JoinedLayout(const std::vector<DTensor>& tensors, int dim) {
  const Layout& layout = tensors[0].layout();
  const int axis = LoneAxis(layout, dim);
  if (axis < 0) return {};
  Shard shard = ShardOf(layout, axis);
  if (!shard.sizes.empty() || !shard.sections.empty()) return {};
  for (const DTensor& tensor : tensors) {
    if (tensor.layout() != layout) return {};
    shard.sections.push_back(tensor.shape()[dim]);
  }
  return {WithShard(layout, axis, shard)};
}

}  // namespace
}  // namespace ops

DTensor Slice(const DTensor& x, int dim, int64_t begin, int64_t end) {
  const OperationScope scope("Slice");
  dim = ops::DimOf(x, dim);
  const int64_t length = x.shape()[dim];
  const Range range{begin < 0 ? begin + length : begin, end < 0 ? end + length : end};
  if (range.begin < 0 || range.end < range.begin || range.end > length) {
    ops::Fail(begin, ":", end, " is outside dim ", dim, " of shape ", ShapeToString(x.shape()));
  }
  return range.size() == length ? x : ops::TakeRanges(x, dim, {range})[0];
}

std::vector<DTensor> Split(const DTensor& x, int dim, const std::vector<int64_t>& sizes) {
  const OperationScope scope("Split");
  dim = ops::DimOf(x, dim);
  const int64_t length = x.shape()[dim];
  std::vector<Range> ranges;
  int64_t at = 0;
  for (const int64_t size : sizes) {
    if (size >= 0 && size <= length - at) ranges.push_back({at, at += size});
  }
  if (sizes.empty() || ranges.size() != sizes.size() || at != length) {
    ops::Fail("the sizes ", absl::StrJoin(sizes, ","), " don't make up dim ", dim, " of shape ",
              ShapeToString(x.shape()));
  }
  return ops::TakeRanges(x, dim, ranges);
}

DTensor Concat(const std::vector<DTensor>& tensors, int dim) {
  const OperationScope scope("Concat");
  if (tensors.empty()) ops::Fail("there are no tensors");
  dim = ops::DimOf(tensors[0], dim);
  const int count = static_cast<int>(tensors.size());
  Operator op{
      .name = "Concat",
      .rule = {.dims = ops::DimsAround(tensors[0], dim, count, 1), .shapes = {tensors[0].shape()}}};
  Shape& shape = op.rule.shapes[0];
  shape[dim] = 0;
  ShardingRule::Inputs& all = op.rule.linear_in.emplace_back();
  for (const DTensor& tensor : tensors) {
    ops::ExpectSameDType(tensors[0], tensor);
    Shape others = tensor.shape();
    if (others.size() == shape.size()) others[dim] = shape[dim];
    if (others != shape) {
      ops::Fail("shapes ", ShapeToString(tensors[0].shape()), " and ",
                ShapeToString(tensor.shape()), " differ outside dim ", dim);
    }
    shape[dim] += tensor.shape()[dim];
    all.push_back(static_cast<int>(all.size()));
  }
  op.output_layouts = ops::JoinedLayout(tensors, dim);
  op.forward = [=](LocalForward& call) {
    const Tensor& whole = call.NewOutput();
    for (int64_t i = 0, at = 0; i < count; at += call.input_shape(i++)[dim]) {
      whole.Slice(dim, at, at + call.input_shape(i)[dim]).CopyFrom(call.input(i));
    }
  };
  op.backward = [=](LocalBackward& call) {
    for (int64_t i = 0, at = 0; i < count; at += call.input_shape(i++)[dim]) {
      call.SetGradient(i, call.output_gradient().Slice(dim, at, at + call.input_shape(i)[dim]));
    }
  };
  return Apply(op, tensors);
}

}  // namespace dtensor
