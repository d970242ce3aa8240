#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "dtensor/dtensor/ops/internal/signature.h"
#include "dtensor/dtensor/ops/internal/support.h"

namespace dtensor {
namespace ops {
namespace {

Shape ResolvedShape(const DTensor& x, DimsView wanted) {
  Shape shape(wanted.begin(), wanted.end());
  const auto free = std::ranges::find(shape, -1);
  if (free != shape.end()) *free = 1;
  const bool is_valid = CheckShape(shape).ok();
  if (is_valid && free != shape.end())
    *free = NumElements(shape) > 0 ? NumElements(x.shape()) / NumElements(shape) : -1;
  if (!is_valid || (free != shape.end() && *free < 0) ||
      NumElements(shape) != NumElements(x.shape())) {
    Fail("can't reshape [", ShapeToString(x.shape()), "] to [", absl::StrJoin(wanted, "x"), "]");
  }
  return shape;
}

// The two shapes fall into runs of dims with equal products. A run may be cut along its first dim,
// where that cuts both shapes between rows: from [2, 12] to [2, 3, 4] is "ab->ab_", in threes.
ShardingRule ReshapeRule(const Shape& from, const Shape& to) {
  std::string before(from.size(), '_'), after(to.size(), '_');
  const std::string letters = Letters(static_cast<int>(from.size()));
  size_t i = 0, j = 0;
  while (NumElements(from) > 0 && i < from.size() && j < to.size()) {
    if ((from[i] == 1) != (to[j] == 1)) {
      ++(from[i] == 1 ? i : j);
      continue;
    }
    if (from[i] == to[j] || std::gcd(from[i], to[j]) > 1) before[i] = after[j] = letters[i];
    for (int64_t left = from[i++], right = to[j++]; left != right;)
      left < right ? left *= from[i++] : right *= to[j++];
  }
  return {.dims = before + "->" + after, .grouped = letters, .linear_in = {{0}}, .shapes = {to}};
}

}  // namespace
}  // namespace ops

DTensor Reshape(const DTensor& x, DimsView shape) {
  const OperationScope scope("Reshape");
  const Shape resolved = ops::ResolvedShape(x, shape);
  if (resolved == x.shape()) return x;
  return Apply({.name = "Reshape",
                .rule = ops::ReshapeRule(x.shape(), resolved),
                .forward =
                    [](LocalForward& call) {
                      call.SetOutput(0, call.input(0).ViewOrCopy(call.output_shape()));
                    },
                .backward =
                    [](LocalBackward& call) {
                      call.SetGradient(0, call.output_gradient().ViewOrCopy(call.input_shape(0)));
                    },
                .scales = Operator::Scales::kPassOn},
               {&x, 1});
}

DTensor Transpose(const DTensor& x, int dim_a, int dim_b) {
  const OperationScope scope("Transpose");
  const std::string before = ops::Letters(static_cast<int>(x.shape().size()));
  std::string after = before;
  std::swap(after[ops::DimOf(x, dim_a)], after[ops::DimOf(x, dim_b)]);
  return Apply(
      {.name = "Transpose",
       .rule = {.dims = before + "->" + after, .linear_in = {{0}}},
       .forward =
           [=](LocalForward& call) { call.SetOutput(0, call.input(0).Transpose(dim_a, dim_b)); },
       .backward =
           [=](LocalBackward& call) {
             call.SetGradient(0, call.output_gradient().Transpose(dim_a, dim_b));
           },
       .scales = Operator::Scales::kPassOn},
      {&x, 1});
}

}  // namespace dtensor
