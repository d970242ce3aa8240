#include "dtensor/dtensor/ops/float8.h"

#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/tensor/internal/math/float8.h"

namespace dtensor {
namespace ops {
namespace {

void ExpectFloat8(DType dtype) {
  if (dtype != DType::kE4M3 && dtype != DType::kE5M2)
    Fail("float8 is e4m3 or e5m2, not ", ToString(dtype));
}

Dims BlockOf(const DTensor& x, const Float8Options& options) {
  ExpectFloat8(options.dtype);
  if (options.scaling == Float8Scaling::kTensor) return {};
  Dims block(x.shape().size(), 1);
  if (2 * block.size() > kMaxDims)
    Fail("row and block scales are for at most ", kMaxDims / 2, " dims");
  if (options.scaling == Float8Scaling::kRow) {
    block[DimOf(x, options.dim)] = Float8Scale::kWholeDim;
  } else {
    if (options.block_size < 1)
      Fail("the block size is ", options.block_size, "; give a positive one");
    block[DimOf(x, -2)] = block[DimOf(x, -1)] = options.block_size;
  }
  return block;
}

void ExpectTensorScaling(const Float8Options& options) {
  ExpectFloat8(options.dtype);
  if (options.scaling != Float8Scaling::kTensor)
    Fail("it makes one scale, not one per row or block");
}

DTensor CastAlready(const DTensor& x, DType dtype, DimsView block) {
  if (x.dtype() == dtype && autograd::Access::ScaleOf(x).block == block) return x;
  Fail("the tensor is float8 already, with another dtype or scaling; use FromFloat8 first");
}

DTensor BesidePayload(const DTensor& scale, const DTensor& x, DimsView block) {
  const BoundLayout layout = ScaleLayout(x.world(), x.bound_layout(), block);
  if (scale.dtype() != DType::kF32 || scale.shape() != layout.shape() ||
      scale.is_local() != x.is_local()) {
    Fail("the scales are ", TypeToString(scale.dtype(), scale.shape()), ", and must be ",
         x.is_local() ? "a local" : "a distributed", " f32[", ShapeToString(layout.shape()), "]");
  }
  return OrThrow(scale.Detach().Redistribute(layout.layout()));
}

DTensor WithGradientCast(const DTensor& x, const Float8Options& options,
                         std::function<DTensor(const DTensor&)> cast) {
  const OperationScope scope("CastGradientToFloat8");
  ExpectTensorScaling(options);
  DTensor same = x.Detach();
  autograd::Record(
      {&x, 1}, {&same, 1},
      [cast = std::move(cast)](absl::Span<const DTensor> gradients) -> autograd::Gradients {
        return {gradients[0].has_scale() ? gradients[0] : cast(gradients[0])};
      });
  autograd::TakeFloat8Gradient(same);
  return same;
}

}  // namespace
}  // namespace ops

DTensor ToFloat8(const DTensor& x, const Float8Options& options) {
  const OperationScope scope("ToFloat8");
  const Dims block = ops::BlockOf(x, options);
  if (x.has_scale()) return ops::CastAlready(x, options.dtype, block);
  ops::ExpectFloat(x);
  const DTensor values = ops::Reduced(x);
  return ops::Quantized(
      values, ops::DynamicScale(values, block, options.dtype, options.power_of_two_scales), block,
      options.dtype);
}

DTensor ToFloat8(const DTensor& x, const DTensor& scale, const Float8Options& options) {
  const OperationScope scope("ToFloat8");
  const Dims block = ops::BlockOf(x, options);
  ops::ExpectFloat(x);
  const DTensor values = ops::Reduced(x);
  // A copy, so that the caller may go on to change theirs.
  return ops::Quantized(values, Clone(ops::BesidePayload(scale, values, block)), block,
                        options.dtype);
}

DTensor ToFloat8(const MeshGroup& group, const DTensor& x, const Float8Options& options) {
  const OperationScope scope("ToFloat8");
  ops::ExpectTensorScaling(options);
  if (!x.is_local()) ops::Fail("the tensor is distributed, and needs no group");
  if (x.has_scale()) return ops::CastAlready(x, options.dtype, {});
  ops::ExpectFloat(x);
  const Tensor amax =
      OrThrow(AllReduce(x.world(), group.ranks(), ops::LocalAmax(x, {}), Reduction::kMax));
  return ops::Quantized(x,
                        DTensor::Local(x.world(), math::ScaleOfAmax(amax, options.dtype,
                                                                    options.power_of_two_scales)),
                        {}, options.dtype);
}

DTensor Float8FromParts(const DTensor& payload, const DTensor& inverse_scale, DType original_dtype,
                        const Float8Options& options) {
  const OperationScope scope("Float8FromParts");
  const Dims block = ops::BlockOf(payload, options);
  if (payload.dtype() != options.dtype)
    ops::Fail("the payload is ", ToString(payload.dtype()), ", not ", ToString(options.dtype));
  if (payload.layout().reduction()) ops::Fail("the payload is Partial, and float8 is never summed");
  if (original_dtype != DType::kF32 && original_dtype != DType::kBF16 &&
      original_dtype != DType::kF16) {
    ops::Fail("the original dtype is f32, bf16 or f16, not ", ToString(original_dtype));
  }
  const DTensor inverse = ops::BesidePayload(inverse_scale, payload, block);
  DTensor scaled = payload.payload();
  autograd::Access::SetScale(
      scaled,
      {autograd::Access::Like(inverse, math::Reciprocal(inverse.local())), block, original_dtype});
  return scaled;
}

DTensor FromFloat8(const DTensor& x) { return Cast(x, x.original_dtype()); }

DTensor CastGradientToFloat8(const DTensor& x, const Float8Options& options) {
  return ops::WithGradientCast(
      x, options, [=](const DTensor& gradient) { return ToFloat8(gradient, options); });
}

DTensor CastGradientToFloat8(const MeshGroup& group, const DTensor& x,
                             const Float8Options& options) {
  if (!x.is_local())
    ThrowInvalid("CastGradientToFloat8: the tensor is distributed, and needs no group");
  return ops::WithGradientCast(
      x, options, [=](const DTensor& gradient) { return ToFloat8(group, gradient, options); });
}

}  // namespace dtensor
