#include "dtensor/tensor/internal/math/flash_attention.h"

#include <algorithm>

#include "dtensor/tensor/internal/gpu.h"
#include "dtensor/tensor/internal/math/attention_launch.h"

namespace dtensor::math {
namespace {

// Fewer would leave most of a tile empty, and too few tiles to fill the GPU.
constexpr int64_t kFewestQueries = 16;
// Leaves the kernels' 32-bit indices room to run a tile past the end.
constexpr int64_t kMostRows = int64_t{1} << 30;

bool HasVectorRows(const Tensor* x) {
  const int64_t bytes = SizeOf(x->dtype());
  int64_t low_bits = reinterpret_cast<int64_t>(x->bytes()) | x->size(3) * bytes;
  for (int dim = 0; dim < 3; ++dim) low_bits |= x->size(dim) > 1 ? x->strides()[dim] * bytes : 0;
  return low_bits % 16 == 0 && x->strides()[3] == 1 && x->num_elements() > 0 &&
         x->size(3) <= AttentionLaunch::kWidest && x->num_elements() / x->size(3) <= kMostRows;
}

bool Suits(const AttentionInputs& inputs, std::initializer_list<const Tensor*> others) {
  const Tensor& queries = inputs.queries;
  const std::initializer_list<const Tensor*> own = {&queries, &inputs.keys, &inputs.values};
  return !queries.device().is_cpu() &&
         (queries.dtype() == DType::kBF16 || queries.dtype() == DType::kF16) &&
         queries.size(2) >= kFewestQueries && std::ranges::all_of(own, HasVectorRows) &&
         std::ranges::all_of(others, HasVectorRows);
}

AttentionLaunch::Heads RowsOf(const Tensor& x) {
  const int64_t bytes = SizeOf(x.dtype());
  const Dims& strides = x.strides();
  return {reinterpret_cast<int64_t>(x.bytes()), strides[0] * bytes, strides[1] * bytes,
          strides[2] * bytes};
}

// Completes `launch` with the inputs, and runs it. `tensors` are those that it has already.
void RunOnGpu(AttentionLaunch launch, const AttentionInputs& inputs,
              std::vector<const Tensor*> tensors) {
  const Tensor &queries = inputs.queries, &keys = inputs.keys, &values = inputs.values;
  std::vector<int32_t> ends;
  ends.reserve(2 * inputs.seen.size());
  for (const Range& keys_seen : inputs.seen) {
    ends.push_back(static_cast<int32_t>(keys_seen.begin));
    ends.push_back(static_cast<int32_t>(keys_seen.end));
  }
  const Tensor seen = Tensor::FromVector({std::ssize(ends)}, ends, queries.allocator());
  tensors.insert(tensors.end(), {&queries, &keys, &values, &seen});
  launch.element = static_cast<Element>(queries.dtype());
  launch.batch = static_cast<int32_t>(queries.size(0));
  launch.heads = static_cast<int32_t>(queries.size(1));
  launch.key_heads = static_cast<int32_t>(keys.size(1));
  launch.query_count = static_cast<int32_t>(queries.size(2));
  launch.key_count = static_cast<int32_t>(keys.size(2));
  launch.width = static_cast<int32_t>(keys.size(3));
  launch.value_width = static_cast<int32_t>(values.size(3));
  launch.scale = static_cast<float>(inputs.scale);
  launch.queries = RowsOf(queries);
  launch.keys = RowsOf(keys);
  launch.values = RowsOf(values);
  launch.seen = reinterpret_cast<const AttentionLaunch::Keys*>(seen.bytes());
  launch.seen_stride = inputs.SeenBy(1) - inputs.SeenBy(0);
  if (inputs.key_bias.defined()) {
    launch.key_bias = reinterpret_cast<const float*>(inputs.key_bias.bytes());
    launch.key_bias_stride = inputs.key_bias.strides()[0];
    tensors.push_back(&inputs.key_bias);
  }
  Gpu::Of(queries.device()).Attend(launch, tensors);
}

}  // namespace

bool AttendOnTensorCores(const AttentionInputs& inputs, const Tensor& out, const Tensor& log_sums,
                         bool continues) {
  if (!Suits(inputs, {&out})) return false;
  AttentionLaunch launch = {};
  launch.continues = continues;
  launch.is_out_f32 = out.dtype() == DType::kF32;
  launch.out = RowsOf(out);
  launch.log_sums = reinterpret_cast<float*>(log_sums.bytes());
  RunOnGpu(launch, inputs, {&out, &log_sums});
  return true;
}

bool AttendBackwardOnTensorCores(const AttentionInputs& inputs,
                                 const AttentionGradients& gradients) {
  const auto& [of_out, log_sums, products, of_queries, of_keys, of_values] = gradients;
  if (!Suits(inputs, {&of_out, &of_queries, &of_keys, &of_values})) return false;
  AttentionLaunch launch = {};
  launch.is_backward = true;
  launch.out = RowsOf(of_out);
  launch.of_queries = RowsOf(of_queries);
  launch.of_keys = RowsOf(of_keys);
  launch.of_values = RowsOf(of_values);
  launch.log_sums = reinterpret_cast<float*>(log_sums.bytes());
  launch.products = reinterpret_cast<const float*>(products.bytes());
  RunOnGpu(launch, inputs, {&of_out, &log_sums, &products, &of_queries, &of_keys, &of_values});
  return true;
}

}  // namespace dtensor::math
