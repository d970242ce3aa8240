#include "dtensor/nn/microbatches.h"

#include "dtensor/dtensor/ops/backward.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/flat_values.h"
#include "dtensor/nn/internal/microbatch_passes.h"
#include "dtensor/nn/internal/pipeline.h"

namespace dtensor::nn {
namespace {

DTensor RowsOf(const DTensor& x, Range rows) {
  const StrictScope lenient(StrictScope::Allow::kEverything);
  DTensor part = Slice(x, 0, rows.begin, rows.end);
  if (x.layout().mesh_spec() == nullptr) return part;
  MeshSpec spec = *x.layout().mesh_spec();
  for (Placement& placement : spec.placements) {
    if (auto* shard = std::get_if<Shard>(&placement); shard != nullptr && shard->dim == 0)
      *shard = {};
  }
  return OrThrow(part.Redistribute(OrThrow(Layout::Create(std::move(spec)))));
}

}  // namespace

std::vector<Values> SplitBatch(const Values& batch, int count) {
  const OperationScope scope("SplitBatch");
  std::optional<int64_t> rows;
  for (const DTensor& x : Flattened(batch)) {
    if (x.shape().empty()) continue;
    if (rows.value_or(x.shape()[0]) != x.shape()[0])
      ops::Fail("one tensor has ", *rows, " rows and another ", x.shape()[0]);
    rows = x.shape()[0];
  }
  if (count < 1 || count > rows.value_or(0))
    ops::Fail("a batch of ", rows.value_or(0), " can't make ", count, " microbatches");
  return VectorOf(Indices(count), [&](int i) {
    return EachChanged(batch, [&](const DTensor& x) {
      return x.shape().empty() ? x : RowsOf(x, EvenPart(x.shape()[0], count, i));
    });
  });
}

DTensor ForwardBackward(Module& model, const std::vector<Values>& microbatches,
                        const LossFunction& loss) {
  if (microbatches.empty()) ThrowInvalid("ForwardBackward: there are no microbatches");
  if (auto* staged = dynamic_cast<Sequential*>(&model);
      staged != nullptr && staged->stages() != nullptr)
    return TrainPipeline(*staged, microbatches, loss);
  MicrobatchPasses passes(model.world(), static_cast<int>(microbatches.size()));
  AccumulateGradients([&] {
    for (int i = 0; i < std::ssize(microbatches); ++i) {
      // Nothing holds the outputs after this, so Backward can reuse their memory.
      const DTensor value = passes.Forward(
          i, [&] { return passes.AddLoss(loss(model.Call(microbatches[i]), microbatches[i])); });
      passes.PrepareBackward(i);
      Backward(value);
    }
  });
  return passes.TotalLoss();
}

}  // namespace dtensor::nn
