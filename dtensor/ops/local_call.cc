#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/dtensor/ops/operator.h"

namespace dtensor {

const Tensor& LocalCall::input(int index) const {
  if (slots_.at(index).tensor.defined()) return slots_[index].tensor;
  ThrowInvalid("input ", index, " is gone; call KeepInput in the forward function");
}

const Shape& LocalCall::input_shape(int index) const {
  return sharding_.inputs.at(index).local_shape;
}

const Shape& LocalCall::global_shape(int input) const {
  return sharding_.inputs.at(input).layout.shape();
}

int64_t LocalCall::Offset(int input, int dim) const {
  return sharding_.inputs.at(input).offsets[OrThrow(ResolveDim(dim, global_shape(input)))];
}

std::vector<Range> LocalCall::Runs(int input, int dim, int rank) const {
  return ops::RunsOf(sharding_.inputs.at(input).layout,
                     OrThrow(ResolveDim(dim, global_shape(input))), rank);
}

std::vector<int> LocalCall::Group(int input, absl::Span<const int> dims) const {
  std::vector<int> resolved;
  for (const int dim : dims) resolved.push_back(OrThrow(ResolveDim(dim, global_shape(input))));
  const Layout& layout = sharding_.inputs.at(input).layout.layout();
  return layout.mesh().GroupAlong(ops::AxesThatCut(layout, resolved), world_.rank());
}

const Shape& LocalForward::output_shape(int index) const {
  return sharding_.outputs.at(index).local_shape;
}

const Tensor& LocalForward::NewOutput(int index) {
  return results_.at(index) =
             Tensor::Empty(output_shape(index), dtypes_[index], world_.allocator());
}

const Tensor& LocalBackward::NewGradient(int input) {
  return results_.at(input) =
             Tensor::Empty(input_shape(input), input_dtype(input), world_.allocator());
}

}  // namespace dtensor
