#include "dtensor/nn/internal/expert_linear.h"

#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/nn/internal/kept.h"

namespace dtensor::nn {
namespace {

// What the forward pass and both gradients share.
struct ExpertRuns {
  // Calls `make(this expert's rows, its matrix)`, which slice a tensor, for each expert.
  template <typename Make>
  void Multiply(ExpertProducts::Kind kind, const std::vector<int>& row_axes,
                const std::vector<int>& depth_axes, const std::vector<int>& column_axes,
                Make make) const {
    ExpertProducts products{*world,   kind,       {},         layout.layout().mesh(),
                            row_axes, depth_axes, column_axes};
    int64_t first = 0;
    for (int64_t expert = 0; expert < std::ssize(counts); first += counts[expert++]) {
      products.each.push_back(
          make([&](const Tensor& x) { return x.Slice(0, first, first + counts[expert]); },
               [&](const Tensor& x) {
                 return x.Slice(0, expert, expert + 1).View({x.size(1), x.size(2)});
               }));
    }
    const ops::RankThreads threads(*world);
    multiply(products);
  }

  Tensor New(DimsView shape) const { return Tensor::Empty(shape, dtype, world->allocator()); }

  DTensor Output(const Tensor& x, const Tensor& weight) const {
    const Tensor out = New({x.size(0), weight.size(1)});
    Multiply(ExpertProducts::kOutput, token_axes, in_axes, out_axes, [&](auto rows, auto matrix) {
      return ExpertProducts::Product{rows(out), rows(x), matrix(weight).Transpose(0, 1)};
    });
    return DTensor::Local(*world, out);
  }

  DTensor InputGradient(const Tensor& gradient, const Tensor& weight) const {
    const Tensor out = New({gradient.size(0), weight.size(2)});
    Multiply(ExpertProducts::kInputGradient, token_axes, out_axes, in_axes,
             [&](auto rows, auto matrix) {
               return ExpertProducts::Product{rows(out), rows(gradient), matrix(weight)};
             });
    return DTensor::Local(*world, out);
  }

  DTensor WeightGradient(const Tensor& gradient, const Tensor& x) const {
    const Tensor out = New(layout.LocalShape(world->rank()));
    Multiply(ExpertProducts::kWeightGradient, out_axes, token_axes, in_axes,
             [&](auto rows, auto matrix) {
               return ExpertProducts::Product{matrix(out), rows(gradient).Transpose(0, 1), rows(x)};
             });
    MeshSpec spec = *layout.layout().mesh_spec();
    for (const int axis : token_axes) spec.placements[axis] = Partial{};
    return OrThrow(
        DTensor::FromLocal(*world, out, OrThrow(Layout::Create(std::move(spec))), layout.shape()));
  }

  World* world;
  // The weight's.
  BoundLayout layout;
  DType dtype;
  std::vector<int64_t> counts;
  std::vector<int> token_axes;
  std::function<void(const ExpertProducts&)> multiply;
  std::vector<int> out_axes = ops::AxesThatCut(layout.layout(), {1});
  std::vector<int> in_axes = ops::AxesThatCut(layout.layout(), {2});
};

}  // namespace

void MultiplyPlainly(const ExpertProducts& products) {
  for (const auto& [out, first, second] : products.each)
    math::MatMul(out, first, second, {.is_one_off = true});
}

DTensor ExpertLinear(const DTensor& rows, const DTensor& weight, const std::vector<int64_t>& counts,
                     const std::vector<int>& token_axes,
                     const std::function<void(const ExpertProducts&)>& multiply) {
  ExpertRuns runs{&rows.world(), weight.bound_layout(), weight.dtype(), counts, token_axes,
                  multiply};
  DTensor out = runs.Output(rows.local(), weight.local());
  std::vector<std::shared_ptr<autograd::Regather>> regathers;
  std::optional<Kept> kept_rows, kept_weight;
  if (autograd::IsRecorded({&rows, 1})) kept_weight.emplace(weight, regathers);
  if (autograd::IsRecorded({&weight, 1})) kept_rows.emplace(rows, regathers);
  autograd::Node* node = autograd::Record(
      {rows, weight}, {&out, 1},
      [runs = std::move(runs), kept_rows, kept_weight](absl::Span<const DTensor> of_outputs) {
        const Tensor& gradient = of_outputs[0].local();
        autograd::Gradients gradients(2);
        if (kept_weight) gradients[0] = runs.InputGradient(gradient, kept_weight->Get().local());
        if (kept_rows) gradients[1] = runs.WeightGradient(gradient, kept_rows->Get().local());
        return gradients;
      });
  if (node != nullptr) node->regathers = std::move(regathers);
  return out;
}

}  // namespace dtensor::nn
