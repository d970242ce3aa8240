#pragma once

#include <vector>

#include "dtensor/dtensor/internal/float8_scale.h"

// The steps of a float8 cast. `block` is as in Float8Scale.
namespace dtensor::ops {

// The largest magnitude of each block in this rank's part, in the shape of its part of the scales.
Tensor LocalAmax(const DTensor& x, DimsView block);
// Collective. From those of all ranks.
DTensor DynamicScale(const DTensor& x, DimsView block, DType dtype, bool power_of_two);
// `x` is not Partial, and `scale` is in its ScaleLayout.
DTensor Quantized(const DTensor& x, const DTensor& scale, DimsView block, DType dtype);
DTensor Dequantized(const DTensor& x, DType dtype);

// `payload` with the one scale of `like`, whose local tensor may be on another mesh.
DTensor WithScaleOf(const DTensor& payload, const DTensor& like);
// Refuses row and block scales, which a local tensor or a view can't keep.
inline constexpr std::string_view kNeedsOneScale =
    "it can't keep row or block scales; use one scale, or FromFloat8";
void ExpectOneScale(const DTensor& x);
// Collective. Fails on all of `ranks` unless their local tensors have the same scale.
void ExpectEqualScales(const DTensor& local, const std::vector<int>& ranks);

// Starts to redistribute a tensor with a scale. Whatever first reads the result waits for it.
DTensor Arriving(const DTensor& x, const Layout& to);

}  // namespace dtensor::ops
