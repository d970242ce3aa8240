#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

// Operators, after PyTorch's; docs/operators.md lists the differences. Each is collective, takes
// inputs in any layouts, and has a gradient. Floats are f32, bf16 or f16, and are worked in f32.
// Dims may count from the end. A result may share its input's memory. They throw Error.
namespace dtensor {

// A parameter type: it refers to its tensor.
class TensorOrScalar {
 public:
  TensorOrScalar(const DTensor& tensor) : tensor_(&tensor) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  TensorOrScalar(T value) : scalar_(value) {}

  // Null for a scalar.
  const DTensor* tensor() const { return tensor_; }
  Scalar scalar() const { return scalar_; }

 private:
  const DTensor* tensor_ = nullptr;
  Scalar scalar_ = 0;
};

// Elementwise, with broadcasting. Different floats give f32, and different integers i64.
DTensor Add(TensorOrScalar a, TensorOrScalar b);
DTensor Sub(TensorOrScalar a, TensorOrScalar b);
DTensor Mul(TensorOrScalar a, TensorOrScalar b);
DTensor Div(TensorOrScalar a, TensorOrScalar b);
DTensor Pow(TensorOrScalar a, TensorOrScalar b);
DTensor Maximum(TensorOrScalar a, TensorOrScalar b);
DTensor Minimum(TensorOrScalar a, TensorOrScalar b);
DTensor Neg(const DTensor& x);
DTensor Abs(const DTensor& x);
DTensor Exp(const DTensor& x);
DTensor Log(const DTensor& x);
DTensor Sqrt(const DTensor& x);
DTensor Rsqrt(const DTensor& x);
DTensor Sin(const DTensor& x);
DTensor Cos(const DTensor& x);
DTensor Tanh(const DTensor& x);
DTensor Sigmoid(const DTensor& x);
DTensor Gelu(const DTensor& x);
// The approximation that GPT-2 uses.
DTensor GeluTanh(const DTensor& x);
DTensor Silu(const DTensor& x);
// Silu(gate) * x, in one pass.
DTensor GatedSilu(const DTensor& gate, const DTensor& x);
DTensor Relu(const DTensor& x);

inline DTensor operator+(TensorOrScalar a, TensorOrScalar b) { return Add(a, b); }
inline DTensor operator-(TensorOrScalar a, TensorOrScalar b) { return Sub(a, b); }
inline DTensor operator*(TensorOrScalar a, TensorOrScalar b) { return Mul(a, b); }
inline DTensor operator/(TensorOrScalar a, TensorOrScalar b) { return Div(a, b); }
inline DTensor operator-(const DTensor& x) { return Neg(x); }

// The comparisons give bool.
DTensor Equal(TensorOrScalar a, TensorOrScalar b);
DTensor NotEqual(TensorOrScalar a, TensorOrScalar b);
DTensor Less(TensorOrScalar a, TensorOrScalar b);
DTensor LessEqual(TensorOrScalar a, TensorOrScalar b);
DTensor Greater(TensorOrScalar a, TensorOrScalar b);
DTensor GreaterEqual(TensorOrScalar a, TensorOrScalar b);
// `a` where `condition` holds, and `b` elsewhere.
DTensor Where(const DTensor& condition, TensorOrScalar a, TensorOrScalar b);
// Between any dtypes, as Tensor::To. It applies a float8 scale, but makes none: see ToFloat8.
DTensor Cast(const DTensor& x, DType dtype);
// A contiguous copy.
DTensor Clone(const DTensor& x);

// Leading dims are batches, and broadcast. A vector counts as one row or one column.
DTensor MatMul(const DTensor& a, const DTensor& b);
enum class WeightOrder : uint8_t { kOutIn, kInOut };
// The last dim of `x` times `weight`, which is [out, in] by default, plus `bias`.
DTensor Linear(const DTensor& x, const DTensor& weight,
               const std::optional<DTensor>& bias = std::nullopt,
               WeightOrder order = WeightOrder::kOutIn);

// One dim or several. None means all.
struct DimList {
  DimList() = default;
  DimList(int dim) : dims{dim} {}
  // Sum(x, true) must not mean dim 1.
  template <typename T>
    requires(std::is_same_v<T, bool> || std::is_floating_point_v<T>)
  DimList(T) = delete;
  DimList(std::initializer_list<int> list) : dims(list) {}
  DimList(std::vector<int> list) : dims(std::move(list)) {}

  std::vector<int> dims;
};

// Over a dim that is cut, these two give a Partial, and the other four reduce it at once.
DTensor Sum(const DTensor& x, const DimList& dims = {}, bool keep_dims = false);
DTensor Mean(const DTensor& x, const DimList& dims = {}, bool keep_dims = false);
// Equal extremes share the gradient.
DTensor Max(const DTensor& x, const DimList& dims = {}, bool keep_dims = false);
DTensor Min(const DTensor& x, const DimList& dims = {}, bool keep_dims = false);
// The first of equal values.
DTensor ArgMax(const DTensor& x, int dim, bool keep_dims = false);
// The vector norm. `p` is positive, and may be infinity.
DTensor Norm(const DTensor& x, double p = 2, const DimList& dims = {}, bool keep_dims = false);

struct Sorted {
  DTensor values;
  // i64.
  DTensor indices;
};
// Equal elements keep their order, and NaN is the largest. A dim that is cut is gathered.
Sorted Sort(const DTensor& x, int dim = -1, bool descending = false);
// The first `k` of that order. Over a dim that is cut, each rank sends only its own first `k`.
Sorted TopK(const DTensor& x, int64_t k, int dim = -1, bool largest = true);

// Along `dim`, the elements of `x` that `indices` name. The two have the same other dims. With that
// dim of `x` cut, the result is Partial.
DTensor Gather(const DTensor& x, int dim, const DTensor& indices);
// The reverse: `x`, plus each of `addends` where its index says, in their order. Those two have one
// shape.
DTensor ScatterAdd(const DTensor& x, int dim, const DTensor& indices, const DTensor& addends);

// One size may be -1.
DTensor Reshape(const DTensor& x, DimsView shape);
DTensor Transpose(const DTensor& x, int dim_a, int dim_b);
// `begin` and `end` may count from the end.
DTensor Slice(const DTensor& x, int dim, int64_t begin, int64_t end);
// Into parts of `sizes`, which add up to the dim's size.
std::vector<DTensor> Split(const DTensor& x, int dim, const std::vector<int64_t>& sizes);
DTensor Concat(const std::vector<DTensor>& tensors, int dim);

// Over a dim that is cut, these three exchange only their sums. The norms take the last dim.
DTensor Softmax(const DTensor& x, int dim = -1);
DTensor LayerNorm(const DTensor& x, const std::optional<DTensor>& weight = std::nullopt,
                  const std::optional<DTensor>& bias = std::nullopt, double epsilon = 1e-5);
DTensor RmsNorm(const DTensor& x, const std::optional<DTensor>& weight = std::nullopt,
                double epsilon = 1e-6);

// The rows of `table` that `ids` name. With the rows cut, the result is Partial.
DTensor Embedding(const DTensor& ids, const DTensor& table);

struct CrossEntropyOptions {
  enum class Result : uint8_t { kMean, kSum, kEach };

  // Targets that don't count.
  int64_t ignore_index = -100;
  Result result = Result::kMean;
};
// In f32. The classes are the last dim of `logits`, which may be cut, and is never gathered.
DTensor CrossEntropy(const DTensor& logits, const DTensor& targets,
                     const CrossEntropyOptions& options = {});

struct RotaryOptions {
  double theta = 10000;
  int64_t first_position = 0;
  // Rotates neighbours, as Meta's code does, and not the two halves, as Hugging Face's does.
  bool interleaved = false;
  // Radians per position for each pair, in place of theta's.
  std::vector<float> frequencies = {};
  // Integers, in place of 0, 1, 2 and so on: [position], or [..., position] for an `x` with heads,
  // which share them. `first_position` is added.
  std::optional<DTensor> positions = std::nullopt;
};
// `x` is [..., position, head_dim].
DTensor Rotary(const DTensor& x, const RotaryOptions& options = {});

struct AttentionOptions {
  // With more keys than queries, as with a cache, the queries are the last positions.
  bool causal = true;
  // Positive. By default, 1 / sqrt(head_dim).
  std::optional<double> scale = std::nullopt;
  // Unless 0, a query sees only the keys that are less than this far from it.
  int64_t window = 0;
  // [..., key], bool or integers: 0 for a key that no query sees.
  std::optional<DTensor> padding_mask = std::nullopt;
  // [..., sequence], integers: the lengths of the sequences that are packed in each row, which
  // don't see each other. A length may be 0, and what is left of a row is one more sequence.
  std::optional<DTensor> sequence_lengths = std::nullopt;
};
// Each is [..., head, position, head_dim]. Neighbouring query heads share a key and value head.
// A query that sees no key gives zeros. If as many keys as queries are cut by position, they pass
// around a ring in parts, and are never gathered.
DTensor Attention(const DTensor& queries, const DTensor& keys, const DTensor& values,
                  const AttentionOptions& options = {});

// The value of a tensor with one element, on the ranks of its layout.
double Item(const DTensor& x);

}  // namespace dtensor

#pragma GCC visibility pop
