#include "dtensor/dtensor/ops/mesh_group.h"

#include <algorithm>
#include <numeric>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/collectives/internal/shared_error.h"
#include "dtensor/dtensor/internal/agreement.h"
#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/replicas.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/placement/internal/cut.h"
#include "dtensor/tensor/internal/math/math.h"

namespace dtensor {
namespace {

const Tensor& LocalOf(const DTensor& x) {
  if (x.is_local()) return x.local();
  ops::Fail("the tensor is distributed, on ", x.layout().ToString(),
            "; pass ToLocal of it, or call Redistribute");
}

int LocalDim(const DTensor& x, int dim) {
  return OrThrow(InOperation(ResolveDim(dim, LocalOf(x).shape())));
}

}  // namespace

MeshGroup::MeshGroup(World& world, const DeviceMesh& mesh, const std::vector<std::string>& axes)
    : world_(&world),
      ranks_(axes.empty() ? std::vector{world.rank()} : OrThrow(mesh.Group(axes, world.rank()))),
      index_(static_cast<int>(std::ranges::find(ranks_, world.rank()) - ranks_.begin())) {}

MeshGroup::Sizes MeshGroup::SizesOf(int64_t length) const {
  if (size() == 1) return {length};
  const Shard shard{.split = SplitRule::kNonEmpty};
  const Cut cut(0, size(), shard);
  OrThrow(InOperation(cut.CheckLength(length)));
  Sizes sizes(size());
  for (int i = 0; i < size(); ++i) sizes[i] = TotalLength(cut.Apply(WholeDim(length), i));
  return sizes;
}

void MeshGroup::CheckSizes(const Sizes& sizes) const {
  if (std::ssize(sizes) != size()) {
    ops::Fail("there are ", sizes.size(), " sizes for a group of ", size(),
              "; give one per member");
  }
  if (std::ranges::min(sizes) < 0) ops::Fail("a size is negative");
}

MeshGroup::Sizes MeshGroup::SizesToCut(const DTensor& x, int dim, const Sizes& given) const {
  const int64_t length = x.shape()[dim];
  if (given.empty()) return SizesOf(length);
  CheckSizes(given);
  const Shard shard{.sizes = given};
  OrThrow(InOperation(Cut(0, size(), shard).CheckLength(length)));
  return given;
}

MeshGroup::LocalStep MeshGroup::Unchanged() {
  return {LocalStep::kKeeps, [](const Tensor& x) { return x; }};
}

MeshGroup::LocalStep MeshGroup::Gathering(int dim, const Sizes& sizes) const {
  return {LocalStep::kJoins, [=, *this](const Tensor& x) {
            return OrThrow(dtensor::AllGather(*world_, ranks_, x, dim, sizes));
          }};
}

MeshGroup::LocalStep MeshGroup::Scattering(int dim, const Sizes& sizes) const {
  return {LocalStep::kComputes, [=, *this](const Tensor& x) {
            return OrThrow(dtensor::ReduceScatter(*world_, ranks_, x, Reduction::kSum, dim, sizes));
          }};
}

MeshGroup::LocalStep MeshGroup::Splitting(int dim, const Sizes& sizes) const {
  const int64_t begin = std::accumulate(sizes.begin(), sizes.begin() + index_, int64_t{0});
  return {LocalStep::kKeeps,
          [=, end = begin + sizes[index_]](const Tensor& x) { return x.Slice(dim, begin, end); }};
}

MeshGroup::LocalStep MeshGroup::Swapping(const Sizes& sent, const Sizes& received) const {
  return {LocalStep::kJoins, [=, *this](const Tensor& x) {
            return OrThrow(dtensor::AllToAllSingle(*world_, ranks_, x, sent, received));
          }};
}

MeshGroup::LocalStep MeshGroup::Summing() const {
  return {LocalStep::kComputes,
          [*this](const Tensor& x) { return OrThrow(dtensor::AllReduce(*world_, ranks_, x)); }};
}

DTensor MeshGroup::Take(const LocalStep& step, const DTensor& x) const {
  const Tensor& local = LocalOf(x);
  if (x.has_scale() && step.kind == LocalStep::kComputes)
    ops::Fail("float8 is never summed; use FromFloat8 first");
  step.kind == LocalStep::kJoins ? ops::ExpectEqualScales(x, ranks_) : ops::ExpectOneScale(x);
  return ops::WithScaleOf(DTensor::Local(*world_, step.run(local)), x);
}

DTensor MeshGroup::Run(const DTensor& x, const LocalStep& forward, LocalStep backward) const {
  DTensor result = Take(forward, x);
  const bool only_moves_gradient = backward.kind != LocalStep::kComputes;
  autograd::Node* node =
      autograd::Record({&x, 1}, {&result, 1},
                       [*this, backward = std::move(backward)](absl::Span<const DTensor> gradients)
                           -> autograd::Gradients { return {Take(backward, gradients[0])}; });
  if (node != nullptr && node->assumed_replicas != nullptr) {
    const auto [mesh, axes] = *node->assumed_replicas;
    const uint32_t others = axes & ~ops::AxesSpanned(mesh, ranks_);
    // As FromLocal does, such a step takes the members' tensors for parts of one whole.
    if (others != axes && forward.kind != LocalStep::kKeeps && only_moves_gradient) {
      node->backward = [](absl::Span<const DTensor>) -> autograd::Gradients {
        ops::FailDifferentWork(ops::kPartsComeFromReplica);
      };
    }
    // Along the group's own axes, the caller has said how the gradients combine.
    node->assumed_replicas =
        others == 0 ? nullptr : std::make_shared<const autograd::AssumedReplicas>(mesh, others);
  }
  if (only_moves_gradient) autograd::TakeFloat8Gradient(result);
  return result;
}

DTensor MeshGroup::AllGather(const DTensor& x, int dim, const Sizes& sizes,
                             Gradient gradient) const {
  const OperationScope scope("AllGather");
  dim = LocalDim(x, dim);
  const Sizes parts = sizes.empty() ? Sizes(size(), x.shape()[dim]) : sizes;
  CheckSizes(parts);
  return Run(x, Gathering(dim, parts),
             gradient == Gradient::kSplit ? Splitting(dim, parts) : Scattering(dim, parts));
}

DTensor MeshGroup::ReduceScatter(const DTensor& x, int dim, const Sizes& sizes) const {
  const OperationScope scope("ReduceScatter");
  dim = LocalDim(x, dim);
  const Sizes parts = SizesToCut(x, dim, sizes);
  return Run(x, Scattering(dim, parts), Gathering(dim, parts));
}

DTensor MeshGroup::Split(const DTensor& x, int dim, const Sizes& sizes) const {
  const OperationScope scope("Split");
  dim = LocalDim(x, dim);
  const Sizes parts = SizesToCut(x, dim, sizes);
  return Run(x, Splitting(dim, parts), Gathering(dim, parts));
}

DTensor MeshGroup::AllReduceGradient(const DTensor& x) const {
  const OperationScope scope("AllReduceGradient");
  return Run(x, Unchanged(), Summing());
}

DTensor MeshGroup::AllReduce(const DTensor& x) const {
  const OperationScope scope("AllReduce");
  return Run(x, Summing(), Unchanged());
}

MeshGroup::Sizes MeshGroup::ReceivedSizes(const Sizes& sent) const {
  const OperationScope scope("ReceivedSizes");
  return Swapping({}, {}).run(Tensor::FromVector({std::ssize(sent)}, sent)).ToVector<int64_t>();
}

DTensor MeshGroup::AllToAllSingle(const DTensor& x, const Sizes& sent,
                                  const Sizes& received) const {
  const OperationScope scope("AllToAllSingle");
  LocalDim(x, 0);
  // The sizes are this rank's own, so the others can't know of a mistake.
  if (std::ssize(sent) != size()) {
    throw Error(
        FailTogether(*world_, ranks_,
                     InOperation(Invalid("there are ", sent.size(), " sizes for a group of ",
                                         size(), "; give one per member"))));
  }
  const Sizes arriving = received.empty() ? ReceivedSizes(sent) : received;
  return Run(x, Swapping(sent, arriving), Swapping(arriving, sent));
}

void MeshGroup::ReduceInPlace(DTensor& x, Reduction reduction, int gradient_factor) const {
  if (!LocalOf(x).is_contiguous()) {
    throw Error(FailTogether(*world_, ranks_,
                             InOperation(Invalid("the tensor is not contiguous; Clone it first"))));
  }
  if (autograd::IsRecorded({&x, 1}) && autograd::Access::EdgeOf(x).node->is_leaf()) {
    throw Error(FailTogether(
        *world_, ranks_,
        InOperation(Invalid("it would overwrite a leaf; Clone it first, or use a NoGradScope"))));
  }
  const auto reduce = [&](const Tensor& local) {
    OrThrow(dtensor::AllReduceInPlace(*world_, ranks_, local, reduction));
    return local;
  };
  const DTensor reduced =
      Run(x, {LocalStep::kComputes, reduce},
          {LocalStep::kComputes, [=](const Tensor& gradient) {
             return gradient_factor == 1
                        ? gradient
                        : math::Mapped(math::Function::kMul, gradient, gradient_factor);
           }});
  if (!reduced.requires_grad()) return;
  if (const autograd::Edge& old = autograd::Access::EdgeOf(x); gradient_factor != 1)
    old.node->outputs[old.output].replaced_at = autograd::Access::EdgeOf(reduced).node->sequence;
  x = reduced;
}

void MeshGroup::AllReduceMeanInPlace(DTensor& x) const {
  const OperationScope scope("AllReduceMeanInPlace");
  ReduceInPlace(x, Reduction::kAvg, 1);
}

void MeshGroup::AllReduceSumInPlace(DTensor& x) const {
  const OperationScope scope("AllReduceSumInPlace");
  ReduceInPlace(x, Reduction::kSum, size());
}

// A reduce-scatter gives the rows of an all-reduce, with half the bytes.
DTensor MeshGroup::ConcatRows(const DTensor& x, const Sizes& sizes) const {
  const OperationScope scope("ConcatRows");
  return AllGather(x, 0, sizes);
}

DTensor MeshGroup::ConcatUnevenRows(const DTensor& x) const {
  const OperationScope scope("ConcatUnevenRows");
  const Tensor length = Tensor::Full({1}, x.shape()[LocalDim(x, 0)], DType::kI64);
  DTensor rows = AllGather(x.Detach(), 0, Gathering(0, {}).run(length).ToVector<int64_t>());
  if (!autograd::Access::EdgeOf(x).is_empty() && autograd::IsRecording())
    autograd::Access::EdgeOf(rows).gap = autograd::Gap::kConcatUnevenRows;
  return rows;
}

bool MeshGroup::IsEqualOnAllRanks(const DTensor& x) const {
  const OperationScope scope("IsEqualOnAllRanks");
  Hasher hasher;
  hasher.Add(x.dtype()).Add(x.shape()).Add(Checksum(LocalOf(x)));
  if (x.has_scale()) hasher.Add(Checksum(x.scale().local()));
  const auto all =
      Gathering(0, {}).run(Tensor::Full({1}, hasher.value(), DType::kI64)).ToVector<int64_t>();
  return std::ranges::count(all, all[0]) == size();
}

}  // namespace dtensor
