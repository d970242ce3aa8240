#include "dtensor/nn/float8/internal/scaled_experts.h"

#include "dtensor/collectives/collectives.h"
#include "dtensor/tensor/internal/math/float8.h"

namespace dtensor::nn {
namespace {

// One operand of every expert, with the dim that is summed over last.
struct ExpertOperands {
  std::vector<Tensor> matrices;
  const std::vector<int>& row_axes;
  DType dtype;
};

std::vector<math::ScaledMatrix> CastEach(const ExpertProducts& products,
                                         const ExpertOperands& operands, bool is_per_row,
                                         bool power_of_two) {
  World& world = products.world;
  std::vector<int64_t> ends = {0};
  for (const Tensor& matrix : operands.matrices)
    ends.push_back(ends.back() + (is_per_row ? matrix.size(0) : 1));
  const Tensor amaxes = Tensor::Zeros({ends.back(), 1}, DType::kF32, world.allocator());
  const auto part_of = [&](const Tensor& all, size_t i) {
    const Tensor part = all.Slice(0, ends[i], ends[i + 1]);
    return is_per_row ? part : part.View({});
  };
  for (size_t i = 0; i < operands.matrices.size(); ++i) {
    if (operands.matrices[i].num_elements() > 0)
      math::Reduce(part_of(amaxes, i), math::Fold::kMagnitude, operands.matrices[i]);
  }
  std::vector<int> axes = products.depth_axes;
  if (!is_per_row) axes.insert(axes.end(), operands.row_axes.begin(), operands.row_axes.end());
  OrThrow(AllReduceInPlace(world, products.mesh.GroupAlong(axes, world.rank()), amaxes,
                           Reduction::kMax));
  const Tensor scales = math::ScaleOfAmax(amaxes, operands.dtype, power_of_two);
  std::vector<math::ScaledMatrix> casts;
  for (size_t i = 0; i < operands.matrices.size(); ++i) {
    // A transposed matrix is cast as it lies.
    const bool is_transposed = operands.matrices[i].strides()[1] != 1;
    math::ScaledMatrix cast{operands.matrices[i], part_of(scales, i)};
    if (is_transposed) cast = cast.Transposed();
    const Tensor values = std::exchange(
        cast.payload, Tensor::Empty(cast.payload.shape(), operands.dtype, world.allocator()));
    math::Quantize(cast.payload, values, cast.scale);
    casts.push_back(is_transposed ? cast.Transposed() : cast);
  }
  return casts;
}

}  // namespace

void MultiplyScaled(const ExpertProducts& products, const Float8Config& config) {
  const Float8MatMulConfig& own = products.kind == ExpertProducts::kOutput ? config.output
                                  : products.kind == ExpertProducts::kInputGradient
                                      ? config.input_gradient
                                      : config.weight_gradient;
  if (!own.enabled) return MultiplyPlainly(products);
  ExpertOperands firsts{{}, products.row_axes, own.first_dtype};
  ExpertOperands seconds{{}, products.column_axes, own.second_dtype};
  for (const ExpertProducts::Product& product : products.each) {
    firsts.matrices.push_back(product.first);
    seconds.matrices.push_back(product.second.Transpose(0, 1));
  }
  const bool is_per_row = own.scaling == Float8Scaling::kRow;
  const auto a = CastEach(products, firsts, is_per_row, config.power_of_two_scales);
  const auto b = CastEach(products, seconds, is_per_row, config.power_of_two_scales);
  for (size_t i = 0; i < a.size(); ++i)
    math::ScaledMatMul(products.each[i].out, a[i], b[i].Transposed(), {}, own.fast_accumulation);
}

}  // namespace dtensor::nn
