#pragma once

#include <vector>

#include "dtensor/tensor/internal/math/math.h"

// Attention on one rank's tensors, in memory that is linear in the lengths. The keys may come in
// several calls.
namespace dtensor::math {

// Each tensor is [batch, head, position, width], with any strides.
struct AttentionInputs {
  Tensor queries;
  Tensor keys;
  Tensor values;
  // The keys that each query sees, for each of the batch in turn, or once for them all. Neither end
  // falls from one query to the next.
  std::vector<Range> seen;
  // If defined, f32 [batch, key]: 0, or minus infinity for a key that no query sees.
  Tensor key_bias;
  double scale;

  // The first of a batch's queries.
  const Range* SeenBy(int64_t batch) const {
    return seen.data() + (std::ssize(seen) > queries.size(2) ? batch * queries.size(2) : 0);
  }
};

// `log_sums` is contiguous f32 [batch, head, query]: the logarithm of each softmax's denominator. A
// query that sees no key gives zeros. With `continues`, both hold the result for other keys, and
// `out` is f32.
void Attend(const AttentionInputs& inputs, const Tensor& out, const Tensor& log_sums,
            bool continues);

struct AttentionGradients {
  // Given. The last two are like `log_sums`: that over all the keys, and each row of the result
  // times its gradient.
  Tensor of_out;
  Tensor log_sums;
  Tensor products;
  // Added to, in f32. The heads of the last two follow each other through the batch.
  Tensor of_queries;
  Tensor of_keys;
  Tensor of_values;
};
void AttendBackward(const AttentionInputs& inputs, const AttentionGradients& gradients);

}  // namespace dtensor::math
